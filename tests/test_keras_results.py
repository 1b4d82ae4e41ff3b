"""Several workers compute what one process does. The reference is the same file under plain `python`."""

import ast
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import Workspace

PROGRAM = Path(__file__).with_name("keras_cases.py")
CASES = [
    each.name
    for each in ast.parse(PROGRAM.read_text()).body
    if any(getattr(decorator, "id", "") == "case" for decorator in getattr(each, "decorator_list", ()))
]
CORE = ["arrays", "on_batch", "several_outputs", "dataset", "masks_and_embeddings", "custom_step"]
SHARED, LEGACY = "data_parallel: true", {"TF_USE_LEGACY_KERAS": "1"}
# The workers, the rest of the spec, and the variables that the reference gets too.
WAYS = {
    "3 workers": (3, SHARED, {}),
    "2 workers": (2, SHARED, {}),
    "4 workers": (4, SHARED, {}),
    "own strategy": (2, "env: {OWN_STRATEGY: 1}", {}),
    "tf-keras": (2, SHARED, LEGACY),
}
# The first test of each way waits for all its cases.
pytestmark = [pytest.mark.xdist_group("keras results"), pytest.mark.timeout(2000)]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """One run for each way, of the cases that were selected for it."""
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    found = {}

    def run(start, cases):
        with Workspace(tmp_path_factory.mktemp("keras")) as work:
            ended = start(work, work.path, *cases).ends(within=1000)
            return [pickle.loads(path.read_bytes()) for path in sorted(work.path.glob("*.pickle"))], ended

    def of(way):
        workers, more, env = WAYS[way]
        if str(env) not in found:
            cases = dict.fromkeys(each["case"] for each in selected if WAYS[each["way"]][2] == env)
            found[str(env)] = run(
                lambda work, *rest: work.start([sys.executable, PROGRAM, *rest], env=env), cases
            )
        if way not in found:
            spec = f"cluster: {{worker: {workers}}}\n{more}"
            cases = [each["case"] for each in selected if each["way"] == way]
            found[way] = run(lambda work, *rest: work.launch(spec, PROGRAM, *rest, env=env), cases)
        return found[str(env)][0][0], *found[way]

    return of


def assert_alike(found, wanted, where):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), where
        for key in wanted:
            assert_alike(found[key], wanted[key], f"{where}, {key}")
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), where
        for at, each in enumerate(wanted):
            assert_alike(found[at], each, f"{where}, {at}")
    else:
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, equal_nan=False, err_msg=where)


def marks(way, case):
    if case in CORE and way in ("3 workers", "own strategy"):
        return [pytest.mark.releases]
    if way == "3 workers" or case in CORE[:2]:
        return [pytest.mark.thorough]
    return [pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("way", "case"), [pytest.param(way, case, marks=marks(way, case)) for way in WAYS for case in CASES]
)
def test_every_worker_has_the_result_of_one_process(results, way, case):
    alone, workers, run = results(way)
    assert len(workers) == WAYS[way][0]
    for index, each in enumerate(workers):
        assert_alike(each[case], alone[case], f"worker {index}")
    assert "neither a sum nor a mean" not in run.stderr
    assert "not shared out" not in run.stderr
