"""What a report says of shared steps, on made-up events whose answers are known."""

import itertools
import json

import msgspec
import pytest
from made_up import LEAD, PEER, SUM, eager, kinds, ledger_of, profile, report_of, shared_run, sharing, steps

from launcher.records.events import Graph, LeadTime, Planned, Repeated, Shrunk
from launcher.reports import html, terminal
from launcher.timing.summary import summarise

SVD = Repeated("model/whiten/Svd", "Svd", "model.py:12", 0.4)


def test_a_run_that_shares_nothing_has_null():
    assert json.loads(msgspec.json.encode(report_of(steps(10))))["sharing"] is None


def test_sharing_is_of_the_longest_step_and_its_largest_batch(tmp_path):
    recorded = sharing(0.95, "validate", rows=512), sharing(0.98), sharing(0, rows=0)
    report, traced = summarise(ledger_of(steps(2, "validate"), steps(10), *recorded))
    assert json.loads(msgspec.json.encode(report))["sharing"] == {
        "step": "step",
        "workers": 4,
        "shared_share": 0.98,
        "bytes_per_step": 2_500_000,
        "estimated_speedup": None,
    }
    assert kinds(report) == []
    said = "4 workers share 98% of the work of step, and sum 2.5 MB a step."
    assert said in terminal.summary(report, tmp_path, 2)
    assert said in html.render(report, traced).decode()


def test_sharing_follows_a_cluster_that_shrinks():
    assert report_of(steps(10), sharing(), sharing(rows=32, workers=3)).sharing.workers == 3


@pytest.mark.parametrize(("share", "found"), [(0.91, []), (0.9, ["not_shared"])])
def test_a_tenth_of_repeated_work_is_a_finding(share, found):
    assert kinds(report_of(steps(10), sharing(share, repeated=[SVD]))) == found


def test_the_finding_names_the_op_its_line_and_the_cost():
    callback = Repeated("PyFunc", "PyFunc", "", 0.1)
    (finding,) = report_of(steps(10), sharing(0.5, repeated=[SVD, callback])).findings
    assert (finding.text, finding.source) == (
        "50% of the work of step is not shared, because of Svd",
        SVD.source,
    )
    assert "40% is due to model/whiten/Svd (Svd, model.py:12); 10% to PyFunc (PyFunc)." in finding.evidence
    assert "4 workers can make it at most 1.6 times as fast" in finding.evidence
    (finding,) = report_of(steps(10, source="job.py:3"), sharing(0.5, repeated=[callback])).findings
    assert finding.source == "job.py:3"
    assert finding.advice.startswith("Python runs only on the lead")


def test_a_step_that_is_not_shared_at_all_says_why():
    report = report_of(steps(10), sharing(0, reason="it runs eagerly"))
    assert [each.text for each in report.findings] == ["step is not shared: it runs eagerly"]
    assert report.sharing.shared_share == 0


@pytest.mark.parametrize(("ms", "found"), [(1, []), (5, ["not_shared"])])
def test_a_lesser_step_has_a_finding_only_if_its_time_matters(ms, found):
    recorded = steps(20), steps(ms, "predict"), sharing(), sharing(0.6, "predict", repeated=[SVD])
    assert kinds(report_of(*recorded)) == found


def test_a_sum_is_a_collective_and_our_own_ops_are_not_listed():
    own = [eager("_ReadVariablesOp", 0, 2), eager("MatMul", 2, 70), (*SUM, 70, 90), eager("Empty", 70, 71)]
    own += [eager("CollectiveReduceV2", 80, 90), eager("CollectiveBcastSendV2", 0, 1)]
    other = [eager("_EagerConst", 0, 2), eager("MatMul", 2, 80), (*SUM, 80, 90)]
    other += [eager("CollectiveReduceV2", 81, 90), eager("CollectiveBcastRecvV2", 0, 100)]
    report = shared_run(own, other)
    assert report.loop.shares == {"compute": 0.68, "peers": 0.1, "communication": 0.1, "overhead": 0.12}
    assert [(op.task, op.type) for op in report.ops] == [(PEER, "MatMul"), (LEAD, "MatMul")]
    assert [(task.compute_ms, task.transfer_ms) for task in report.tasks] == [(68, 10), (78, 10)]
    assert [(each.bytes_per_step, each.count_per_step) for each in report.transfers] == [(4000, 1)] * 2
    assert (report.findings, report.warnings) == ([], [])


def test_a_py_function_of_the_users_stays_one():
    own = [("all_reduce/EagerPyFunc", "EagerPyFunc", 0, 90)]
    assert [op.type for op in shared_run(own, []).ops] == ["EagerPyFunc"]


@pytest.mark.parametrize(
    ("own_ms", "other_ms", "share", "found"),
    [
        (30, 30, 1, ["communication_bound"]),
        (40, 90, 1, ["straggler"]),
        (90, 20, 0.3, ["not_shared"]),
        (40, 90, 0.3, ["not_shared", "straggler"]),
    ],
)
def test_findings_of_a_shared_step(own_ms, other_ms, share, found):
    own, other = ([eager("MatMul", 0, ms), (*SUM, ms, 95)] for ms in (own_ms, other_ms))
    assert kinds(shared_run(own, other, sharing(share, workers=2, repeated=[SVD]))) == found


@pytest.mark.parametrize(("computed_ms", "found"), [(90, []), (70, ["large_transfer"])])
def test_a_large_sum_is_a_finding_only_where_it_is_not_hidden_behind_ops(computed_ms, found):
    ops = [eager("MatMul", 0, computed_ms), (*SUM, 65, 95)]
    assert kinds(shared_run(ops, ops, size=16_000_000)) == found


@pytest.mark.parametrize(("alone_ms", "share"), [(5, 1), (20, 0.75)])
def test_what_the_lead_does_alone_counts_by_its_traced_time(alone_ms, share):
    rest = [eager("MatMul", alone_ms, alone_ms + 30), (*SUM, alone_ms + 30, alone_ms + 31)]
    report = shared_run([("whiten/Qr", "Qr", 0, alone_ms), *rest], rest)
    assert report.sharing.shared_share == share
    said = ["25% of the work of step is not shared, because of Qr"]
    assert [each.text for each in report.findings] == said * (share < 1)


def estimated(own, other, *events, graph_ms=90, sums_ms=10, plumbing_ms=6, host="b", share=1, **more):
    """A plain call takes 4 ms beside the graph and the plumbing. `adam` is the optimiser's op."""
    planned = Shrunk([Planned(LEAD, "script", "a", True), Planned(PEER, "steps", host, False)], {}, time=2)
    graph = Graph(1, {"MatMul": [], SUM[0]: ["MatMul"]}, {}, {}, [], {"adam": -1}, task=LEAD, time=3)
    lead_time = LeadTime(100, *(100_000 * ms for ms in (graph_ms, sums_ms, plumbing_ms)))
    plain = steps(graph_ms + plumbing_ms + 4, lead_time=lead_time, **more)
    profiles = profile(200, *own), profile(200, *other, task=PEER)
    return report_of(planned, graph, plain, sharing(share, workers=2), *profiles, *events)


def step_of(rows_ms=70, sum_ms=10, update_ms=10, kind="Tanh"):
    ends = list(itertools.accumulate([0, rows_ms, sum_ms, update_ms]))
    return [("dense", kind, *ends[:2]), (*SUM, *ends[1:3]), ("adam", "XlaLaunch", *ends[2:])]


OVERLAPPING = [*step_of(), ("other", "Tanh", 0, 70)]
BESIDE_THE_UPDATE = [*step_of(), ("metric", "Tanh", 80, 90)]
MAPPED = [eager("MapDefun", 0, 50), ("dense", "Tanh", 40, 70), *step_of()[1:]]


@pytest.mark.parametrize(
    ("own", "other", "more", "alone_ms", "shared_ms"),
    [
        pytest.param(step_of(), step_of(), {}, 70 + 70 + 10 + 4, 100, id="the update counts once"),
        pytest.param(step_of(140, 20, 20), step_of(140, 20, 20), {}, 154, 100, id="tracing is slow"),
        pytest.param(OVERLAPPING, OVERLAPPING, {}, 154, 100, id="ops overlap"),
        pytest.param(BESIDE_THE_UPDATE, BESIDE_THE_UPDATE, {}, 75 + 75 + 5 + 4, 100, id="two kinds overlap"),
        pytest.param(step_of(), step_of(), {"python_ms": 30, "input_ms": 20}, 204, 150, id="Python once"),
        pytest.param(step_of(40, 40), step_of(), {"sums_ms": 40}, 40 + 70 + 10 + 4, 100, id="waiting"),
        pytest.param(step_of(), step_of(), {"share": 0.6}, 100 + 10 + 4, 100, id="repeated on the batch"),
        pytest.param(MAPPED, MAPPED, {"graph_ms": 50, "plumbing_ms": 40}, 154, 94, id="moved maps"),
    ],
)
def test_the_speedup_counts_what_one_process_would_do(own, other, more, alone_ms, shared_ms):
    assert estimated(own, other, **more).sharing.estimated_speedup == round(alone_ms / shared_ms, 2)


def test_the_speedup_is_shown(tmp_path):
    report = estimated(step_of(), step_of())
    assert kinds(report) == []
    said = "The loop is about 1.5 times as fast as on one of them."
    assert said in " ".join(terminal.summary(report, tmp_path, 2).split())
    assert said in html.render(report, []).decode()


@pytest.mark.parametrize(
    ("ops", "more", "text", "cause", "advice"),
    [
        (step_of(20, 60), {"sums_ms": 60}, "would be faster", "60 ms on summing 2.5 MB", "or a faster link"),
        (
            step_of(20, 60),
            {"sums_ms": 60, "host": "a"},
            "would be faster",
            "60 ms on summing",
            "batch. Other",
        ),
        (
            step_of(15, 10, 65),
            {},
            "would be about as fast",
            "65 ms on work that is not split",
            "larger batch",
        ),
        (step_of(), {"python_ms": 400}, "would be about as fast", "404 ms on the lead's", "between steps"),
        (step_of(kind="MatMul"), {"host": "a"}, "with the cores of 2", "10 ms on work", "plain `python`"),
    ],
)
def test_sharing_that_does_not_pay_says_why(ops, more, text, cause, advice):
    (finding,) = (
        each for each in estimated(ops, ops, **more).findings if each.kind == "sharing_does_not_pay"
    )
    assert finding.text.startswith(f"One process {text}")
    assert f"own rows, and {cause}" in finding.evidence
    assert advice in finding.advice


def test_the_python_around_other_folds_is_not_charged_to_one_folds_steps():
    fold = steps(4, "fold 2", python_ms=400), sharing(1, "fold 2", workers=2)
    report = estimated(step_of(), step_of(), *fold, python_ms=400)
    (finding,) = (each for each in report.findings if each.kind == "sharing_does_not_pay")
    assert "and 404 ms on the lead's" in finding.evidence


def test_slow_input_is_not_blamed_on_sharing():
    assert kinds(estimated(step_of(), step_of(), input_ms=900)) == ["input_bound"]


def test_one_process_cannot_have_the_cores_of_two_hosts():
    assert kinds(estimated(step_of(kind="MatMul"), step_of(kind="MatMul"))) == []


@pytest.mark.releases
@pytest.mark.thorough
def test_the_report_of_a_real_shared_step(work):
    job = """
        import time
        import tensorflow as tf

        weights = tf.Variable(tf.ones([256, 256]))

        @tf.function
        def step(x):
            x = tf.ensure_shape(tf.numpy_function(lambda x: time.sleep(0.1) or x, [x], tf.float32), x.shape)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x @ weights) ** 2)
            weights.assign_sub(1e-6 * tape.gradient(loss, weights))

        for _ in range(10):
            step(tf.ones([64, 256]))
    """
    spec = "cluster: {worker: 2}\ndata_parallel: true"
    report = work.launch(spec, job, flags=["--trace", "all"]).ends().report
    assert [(each["kind"], each["source"]) for each in report["findings"]][:1] == [
        ("not_shared", "job0.py:8")
    ]
    assert (report["sharing"]["bytes_per_step"], report["warnings"]) == (256 * 256 * 4, [])
    assert [(each["largest"], each["bytes_per_step"]) for each in report["transfers"]] == [
        ("all_reduce", 256 * 256 * 4)
    ] * 2
    kinds = {op["type"] for op in report["ops"]}
    assert "PyFunc" in kinds
    assert not kinds & {"EagerPyFunc", "Empty", "Fingerprint", "_ReadVariablesOp", "DisableCopyOnRead"}


@pytest.mark.thorough
def test_sums_of_varying_size_are_measured_and_a_freed_model_loses_nothing(work):
    job = """
        import gc
        import tensorflow as tf

        def train():
            table = tf.Variable(tf.ones([1000, 64]))

            @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)])
            def step(ids):
                with tf.GradientTape() as tape:
                    x = tf.reduce_mean(tf.gather(table, ids), 1)
                    for _ in tf.range(3):
                        x = tf.tanh(x - tf.reduce_mean(x, 0))
                    loss = tf.reduce_mean(x**2)
                table.scatter_sub(tape.gradient(loss, table))

            for _ in range(5):
                step(tf.ones([32, 10], tf.int32))

        train()
        gc.collect()
    """
    spec = "cluster: {worker: 2}\ndata_parallel: true"
    report = work.launch(spec, job, flags=["--trace", "all"]).ends().report
    assert report["notices"] == []
    assert [each["bytes_per_step"] for each in report["transfers"]] == [
        report["sharing"]["bytes_per_step"]
    ] * 2
    assert report["transfers"][0]["largest_bytes"] >= 32 * 10 * 64 * 4
    assert any(each["type"] == "transfer" for each in report["critical_path"])
