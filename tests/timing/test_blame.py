"""A report hides no stall and blames nobody falsely, on made-up events whose answers are known."""

import types

import pytest
from made_up import LEAD, MS, PEER, SUM, eager, kinds, ledger_of, profile, report_of, shared_run, steps

from launcher.records import events
from launcher.records.events import Calls, CallState, Gap, Graph, Interval, LeadTime, Steps, Variable
from launcher.task.tracing import pace
from launcher.task.tracing.recorder import Recorder
from launcher.task.tracing.steps import Timed
from launcher.timing import comparison
from launcher.timing.ledger import Ledger
from launcher.timing.summary import summarise

RING = "sum", "CollectiveReduceV2"


def recorded(monkeypatch, *script):
    """What the recorder sends for these calls of 10 ms, and these pauses in seconds."""
    sent, now = [], [0]
    channel = types.SimpleNamespace(connected=True, on_tick=[], note=print, send=sent.append)
    channel.safely = lambda function, *arguments: function(*arguments)
    monkeypatch.setattr(pace.local, "pace", pace.Pace())
    monkeypatch.setattr(pace.Pace, "now", lambda _: now[0])
    recorder = Recorder(channel, types.SimpleNamespace(finish=list))
    for each in script:
        if isinstance(each, str):
            with Timed(recorder, recorder.names.step("session", each)):
                now[0] += 10**7
        else:
            now[0] += int(each * 1e9)
    recorder.finish()
    sent[0].task, sent[0].time = LEAD, 50
    return sent[0]


EPOCH = ["train"] * 51


@pytest.mark.parametrize(
    ("script", "seconds", "found"),
    [
        pytest.param([*EPOCH, "validate", 8, *EPOCH, "validate"], 8, True, id="after a first call"),
        pytest.param([*EPOCH, "save", 8, *EPOCH], 8, True, id="after a step that comes once"),
        pytest.param([*EPOCH, 8, "validate", *EPOCH], 8, True, id="before a first call"),
        pytest.param([*EPOCH, 3, *EPOCH], 3, True, id="between two calls"),
        pytest.param([*EPOCH, 3, *["other"] * 51], 3, False, id="building the next model"),
        pytest.param(["init", 8, "train", 8, *EPOCH], 0, False, id="before the loop"),
    ],
)
def test_once_the_loop_has_begun_every_pause_is_part_of_it(monkeypatch, script, seconds, found):
    report = report_of(recorded(monkeypatch, *script))
    assert report.loop.seconds * report.loop.shares.get("between", 0) == pytest.approx(seconds, abs=0.01)
    assert kinds(report) == ["between_steps"] * found
    assert not found or report.findings[0].evidence.startswith(f"1 pause took {seconds} s")


@pytest.mark.parametrize(("step", "advice"), [("train", "use longer epochs"), ("mine", "before the loop")])
def test_a_pause_inside_fit_gets_advice_that_a_keras_user_can_follow(monkeypatch, step, advice):
    (finding,) = report_of(recorded(monkeypatch, *[step] * 51, 8, *[step] * 51)).findings
    assert advice in finding.advice


def test_a_pause_is_not_split_as_the_traced_gaps_were():
    traced = profile(1, ("mm", "MatMul", 0, 1), ("Conv2D", "Conv2D", 1, 11))
    traced.intervals.append(Interval("step", 3, 11 * MS, 12 * MS, graph=1))
    calls = steps(1, python_ms=10)
    calls.calls[0].gaps.append(Gap(8000 * MS, 0))
    report = report_of(calls, traced)
    assert report.loop.seconds * report.loop.shares["between"] == pytest.approx(8, abs=0.01)
    assert kinds(report) == ["between_steps"]


@pytest.mark.parametrize(
    ("input_ms", "part", "kind"), [(0, "unsplit", "stalled_calls"), (8000, "input", "input_bound")]
)
def test_a_stall_inside_a_call_is_not_compute(input_ms, part, kind):
    stall = Calls("step", "function", [8010 * MS], states=[CallState.PLAIN], inputs=[input_ms * MS])
    report = report_of(steps(10), Steps([stall], task=LEAD, time=51), profile(10, ("mm", "MatMul", 0, 10)))
    assert report.loop.shares == pytest.approx({part: 8 / 9.01, "compute": 1.01 / 9.01}, abs=0.002)
    assert kinds(report) == [kind]


def waiting(ms):
    return [("next", "IteratorGetNext", 0, ms), ("mm", "MatMul", ms, ms + 10), (*RING, ms + 10, 100)]


def two_scripts(own, other):
    return report_of(steps(100), steps(100, task=PEER), profile(100, *own), profile(100, *other, task=PEER))


@pytest.mark.parametrize(
    ("own_ms", "other_ms", "text"), [(85, 0, "85% of the loop"), (0, 85, "The others wait")]
)
def test_waiting_for_input_is_not_straggling(own_ms, other_ms, text):
    report = two_scripts(waiting(own_ms), waiting(other_ms))
    assert (kinds(report), [task.straggler for task in report.tasks]) == (["input_bound"], [False, False])
    assert report.findings[0].text.startswith(text)


def test_input_that_all_wait_for_excuses_nobody():
    slow = [("next", "IteratorGetNext", 0, 20), ("mm", "MatMul", 20, 95), (*RING, 95, 100)]
    assert kinds(two_scripts(waiting(20), slow)) == ["straggler"]


def test_a_worker_that_computes_beside_its_sum_is_not_kept_waiting():
    own = [eager("MatMul", 0, 90), (*SUM, 30, 95)]
    assert kinds(shared_run(own, [eager("MatMul", 0, 90), (*SUM, 90, 95)])) == []


def test_workers_that_take_turns_at_being_last_are_no_stragglers():
    second = "all_reduce.7", "EagerPyFunc"
    own = [eager("MatMul", 0, 5), (*SUM, 5, 46), eager("MatMul", 46, 90), (*second, 90, 91)]
    other = [eager("MatMul", 0, 45), (*SUM, 45, 46), eager("MatMul", 46, 50), (*second, 50, 91)]
    assert "straggler" not in kinds(shared_run(own, other))


@pytest.mark.parametrize(
    ("plain", "found"),
    [
        (steps(100, count=10**4), True),
        (steps(50, count=10**4), False),
        (steps(100, lead_time=LeadTime(100, 9000 * MS, 500 * MS)), False),
    ],
    ids=["always late", "slowed by tracing", "late only when traced"],
)
def test_a_straggler_must_be_late_in_untraced_calls_too(plain, found):
    own, other = ([eager("MatMul", 0, ms), (*SUM, ms, 95)] for ms in (40, 90))
    report = shared_run(own, other, plain)
    assert ("straggler" in kinds(report), report.tasks[1].straggler) == (found, found)


def test_maps_that_moved_to_the_workers_are_input():
    ops = [eager("MapDefun", 0, 90), eager("MatMul", 60, 95), (*SUM, 95, 100)]
    report = shared_run(ops, ops)
    assert (report.loop.shares["input"], kinds(report)) == (0.6, ["input_bound"])
    assert "already share the pipeline's maps" in report.findings[0].evidence


@pytest.mark.parametrize(
    ("paths", "said", "unsaid"),
    [
        (["BatchV2::Map"], ["num_parallel_calls", ".prefetch", ".cache"], []),
        (["Prefetch::BatchV2::ParallelMapV2"], ["parallel already"], ["num_parallel_calls", "prefetch"]),
        (["Prefetch::ParallelMapV2", "Prefetch::ParallelMapV2::MemoryCacheImpl"], ["cheaper"], [".cache"]),
        (["Prefetch::FlatMap::Generator"], ["Python that yields"], ["map", "prefetch", "cache"]),
        (["Prefetch::ParallelMapV2::FlatMap::TFRecord"], ["interleave"], ["`map`", "prefetch"]),
        (["Prefetch::ParallelInterleaveV4::TFRecord"], ["faster disk"], ["num_parallel_calls", "prefetch"]),
        (["Prefetch", "Prefetch::ParallelMapV2"], ["one stage at a time"], ["parallel", "prefetch"]),
        ([], ["one stage at a time"], ["parallel", "prefetch"]),
    ],
)
def test_advice_on_input_fits_the_pipeline(paths, said, unsaid):
    """The first stage is the slow one."""
    stages = {path: 10 if at else 44 * MS for at, path in enumerate(paths)}
    traced = profile(50, ("next", "IteratorGetNext", 0, 45), ("mm", "MatMul", 45, 50), stages=stages)
    (finding,) = report_of(steps(50), traced).findings
    assert [word for word in (*said, *unsaid) if word in finding.advice] == said


def sums(graph, *ops, sizes=()):
    """A shared step of a product and these sums. `sizes` are those that the workers recorded."""
    ops = [eager("MatMul", 0, 10), *ops]
    profiles = [profile(100, *ops, task=task) for task in (LEAD, PEER)]
    for each in profiles:
        for op, size in zip(each.ops[1:], sizes, strict=False):
            op.bytes = size
    for each in profiles:
        each.window = 2
    graph = Graph(1, {"MatMul": []}, sources={}, variables=[], updates={}, task=LEAD, time=4, **graph)
    return shared_run([], [], graph, *profiles)


TOP = "all_reduce", "EagerPyFunc", 10, 20
INNER = "while/body/_1/all_reduce", "EagerPyFunc", 20, 90
ON_DEVICE = [(f"all_reduce/{part}", RING[1], 10, 20) for part in ("sum", "check")]


@pytest.mark.parametrize(
    ("graph", "ops", "sizes", "row"),
    [
        ({}, [TOP, INNER], [32, 9000], (9032, INNER[0], 9000)),
        ({"inner_sums": {"all_reduce": 500}}, [TOP, INNER], [], (532, INNER[0], 500)),
        ({}, [TOP, INNER], [], (None, INNER[0], None)),
        ({}, ON_DEVICE, [], (32, "all_reduce", 32)),
    ],
    ids=["as recorded", "fixed in a loop", "unknown", "on devices"],
)
def test_each_sum_has_its_own_size_and_a_small_one_is_not_the_largest(graph, ops, sizes, row):
    report = sums({"sizes": {"all_reduce": 32}, **graph}, *ops, sizes=sizes)
    assert [(each.bytes_per_step, each.largest, each.largest_bytes) for each in report.transfers] == [row] * 2


def test_compare_takes_no_unknown_size_for_zero():
    known, unknown = (sums({"sizes": {}}, TOP, sizes=sizes) for sizes in ([9000], []))
    assert comparison.traffic(known, unknown) == []


def test_an_op_is_no_layer_at_any_depth():
    variables = [Variable(f"net/{name}/kernel", 4, LEAD, f"net/{name}/MatMul") for name in "ab"]
    graph = Graph(1, {"net/mul": []}, {}, {}, variables, {}, ["add_5", "net/add_6"], task=LEAD)
    names = "add_5", "net/add_6", "net/mul", "net/add_7", "net/a"
    traced = profile(10, *((f"gradient_tape/{name}/Sum", "Sum", 0, 10) for name in names))
    assert {each.name for each in report_of(steps(10), graph, traced).layers} == {"a", "b", "add_7"}


def test_a_running_attempt_has_the_phase_that_it_is_in():
    ended = [events.PhaseEnded(name, time=at) for at, name in enumerate(("connect", "import", "servers"), 2)]
    began = events.AttemptBegan([], time=1)
    for count, last in ((1, ("import", 8)), (3, ("job", 6))):
        ledger = Ledger.of([began, *ended[:count], events.Usage({}, time=10)])
        phase = summarise(ledger, is_live=True)[0].phases[-1]
        assert (phase.name, phase.seconds) == last
    assert [phase.name for phase in summarise(ledger_of())[0].phases] == ["job"]
