"""What changed between two runs."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from launcher.text import short_name
from launcher.timing.model import PARTS, Report
from launcher.timing.steps import StepBook
from launcher.timing.tally import Tally

LEAST_CALLS = 6
# Two runs of one program differ by more than the calls within a run do, so the spread alone is not enough.
MARGIN = 1.2
_WORTH_NAMING = 0.1  # of the step's change

Verdict = Literal["faster", "slower", "within noise", "too few calls", "new", "gone"]


class StepChange(NamedTuple):
    name: str
    before_ms: float | None
    after_ms: float | None
    verdict: Verdict


class Place(NamedTuple):
    what: str
    before: float
    after: float


def steps(before: StepBook, after: StepBook) -> list[StepChange]:
    """Compares the steps by their periods, so that a change in what a step waits for counts as well."""
    old, new = ({row.name: book.leading(row.name)[1] for row in book.rows()} for book in (before, after))
    with_gaps = all(tally.knows_states for tally in (*old.values(), *new.values()))  # Earlier runs have none.
    changes = []
    for name in new | old:
        one, other = (_quartiles(tallies.get(name), with_gaps) for tallies in (old, new))
        before_ms, after_ms = (each.median if each else None for each in (one, other))
        changes.append(StepChange(name, before_ms, after_ms, _verdict(one, other)))
    return changes


def places(before: Report, after: Report, changes: list[StepChange]) -> list[Place]:
    """The waits, tasks, ops and transfers that account for a change in the main step, in ms a step."""
    moved = [change for change in changes if change.verdict in ("faster", "slower")]
    if not moved:
        return []
    main = after.traced_step.name if after.traced_step and before.traced_step else None
    change = next((each for each in moved if each.name == main), moved[0])
    difference_ms = (change.after_ms or 0) - (change.before_ms or 0)
    found = _differences(*(dict(_waits(report, change.name)) for report in (before, after)))
    if main:
        found += _differences(dict(_times(before)), dict(_times(after)))
    telling = [each for each in found if (each.after - each.before) / difference_ms >= _WORTH_NAMING]
    return sorted(telling, key=lambda each: -abs(each.after - each.before))


def traffic(before: Report, after: Report) -> list[Place]:
    """The pairs of tasks whose bytes a step have changed."""
    if not (before.traced_step and after.traced_step):
        return []
    old, new = (
        {_pair(row.source, row.destination): row.bytes_per_step or 0 for row in report.transfers}
        for report in (before, after)
    )
    rows = (*before.transfers, *after.transfers)
    unknown = {_pair(row.source, row.destination) for row in rows if row.bytes_per_step is None}
    known = (each for each in _differences(old, new) if each.what not in unknown)
    return [each for each in known if max(each[1:]) > max(1000, MARGIN * min(each[1:]))]


class _Quartiles(NamedTuple):
    calls: int
    low: float
    median: float
    high: float


def _quartiles(tally: Tally | None, with_gaps: bool) -> _Quartiles | None:
    if not tally:
        return None
    # A span's gap holds the other steps.
    parts = [tally.usual, *[tally.gaps] * (with_gaps and tally.kind != "span")]
    low, median, high = (sum(each.percentile_ms(share) or 0 for each in parts) for share in (0.25, 0.5, 0.75))
    return _Quartiles(tally.count, low, median or tally.first_us / 1000, high)


def _verdict(old: _Quartiles | None, new: _Quartiles | None) -> Verdict:
    if not (old and new):
        return "gone" if old else "new"
    if min(old.calls, new.calls) < LEAST_CALLS:
        return "too few calls"
    if new.low > MARGIN * old.high + 0.01:
        return "slower"
    return "faster" if old.low > MARGIN * new.high + 0.01 else "within noise"


def _waits(report: Report, name: str) -> Iterator[tuple[str, float]]:
    step = next(step for step in report.steps if step.name == name)
    yield PARTS["input"], step.input_ms or 0
    yield PARTS["between"], (step.between_ms or 0) * (step.kind != "span")


def _times(report: Report) -> Iterator[tuple[str, float]]:
    for task in report.tasks:
        yield f"compute on {task.name}", task.compute_ms or 0
    for op in report.ops:
        if report.traced_step and op.step == report.traced_step.name:
            yield f"{op.name} ({op.type}) on {short_name(op.task)}", op.ms_per_step
    for row in report.transfers:
        yield f"transfers {_pair(row.source, row.destination)}", row.ms_per_step


def _differences(old: Mapping[str, float], new: Mapping[str, float]) -> list[Place]:
    return [Place(name, old.get(name, 0), new.get(name, 0)) for name in {**old, **new}]


def _pair(source: str, destination: str) -> str:
    return f"from {short_name(source)} to {short_name(destination)}"
