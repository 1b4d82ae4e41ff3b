"""Several workers compute what one process does. The reference is the same file under plain `python`."""

import ast
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import Workspace

PROGRAM = Path(__file__).parents[1] / "keras_cases.py"
CASES = [
    each.name
    for each in ast.parse(PROGRAM.read_text()).body
    if any(getattr(decorator, "id", "") == "case" for decorator in getattr(each, "decorator_list", ()))
]
CORE = ["arrays", "on_batch", "several_outputs", "dataset", "masks_and_embeddings", "custom_step"]
SHARED, LEGACY = "cluster: {worker: %d}\ndata_parallel: true", {"TF_USE_LEGACY_KERAS": "1"}
EVERYWHERE = "cluster: {worker: {tasks: %d, run: script}}\ndata_parallel: true"
# The spec, how many copies of the script it has, and the variables that the reference gets too.
WAYS = {
    "3 workers": (SHARED % 3, 1, {}),
    "on every worker": (EVERYWHERE % 3, 3, {}),
    "own strategy": ("cluster: {worker: 2}\nenv: {OWN_STRATEGY: 1}", 2, {}),
    "tf-keras": (SHARED % 2, 1, LEGACY),
    "tf-keras on every worker": (EVERYWHERE % 2, 2, LEGACY),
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
        spec, _, env = WAYS[way]
        if str(env) not in found:
            cases = dict.fromkeys(each["case"] for each in selected if WAYS[each["way"]][2] == env)
            found[str(env)] = run(
                lambda work, *rest: work.start([sys.executable, PROGRAM, *rest], env=env), cases
            )
        if way not in found:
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
    is_core = case in CORE and way in ("3 workers", "own strategy")
    if is_core:
        return [pytest.mark.releases, *[pytest.mark.thorough] * (way != "3 workers")]
    is_in_ci = way == "3 workers" or (way in ("on every worker", "tf-keras") and case in CORE)
    return [pytest.mark.thorough if is_in_ci else pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("way", "case"), [pytest.param(way, case, marks=marks(way, case)) for way in WAYS for case in CASES]
)
def test_every_worker_has_the_result_of_one_process(results, way, case):
    alone, workers, run = results(way)
    if isinstance(alone[case], str):
        pytest.skip(alone[case])
    assert len(workers) == WAYS[way][1]
    for index, each in enumerate(workers):
        assert_alike(each[case], alone[case], f"worker {index}")
    assert run.stderr.count("is not shared:") <= 2 * ("eager" in alone), run.stderr
    assert run.report["sharing"]["workers"] > 1
