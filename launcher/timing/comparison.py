"""What changed between two runs."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from launcher.text import short_name
from launcher.timing.model import Report, StepRow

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


def steps(before: Report, after: Report) -> list[StepChange]:
    old, new = ({step.name: step for step in report.steps} for report in (before, after))
    return [
        StepChange(
            name, _typical(old.get(name)), _typical(new.get(name)), _verdict(old.get(name), new.get(name))
        )
        for name in new | old
    ]


def places(before: Report, after: Report, changes: list[StepChange]) -> list[Place]:
    """The tasks, ops and transfers that account for a change in the traced step, in ms a step."""
    moved = [change for change in changes if change.verdict in ("faster", "slower")]
    if not (moved and before.traced_step and after.traced_step):
        return []
    change = next((each for each in moved if each.name == after.traced_step.name), moved[0])
    difference_ms = (change.after_ms or 0) - (change.before_ms or 0)
    found = _differences(dict(_times(before)), dict(_times(after)))
    telling = [each for each in found if (each.after - each.before) / difference_ms >= _WORTH_NAMING]
    return sorted(telling, key=lambda each: -abs(each.after - each.before))


def traffic(before: Report, after: Report) -> list[Place]:
    """Bytes a step."""
    if not (before.traced_step and after.traced_step):
        return []
    old, new = (
        {_pair(row.source, row.destination): row.bytes_per_step or 0 for row in report.transfers}
        for report in (before, after)
    )
    return [each for each in _differences(old, new) if max(each[1:]) > max(1000, MARGIN * min(each[1:]))]


def _verdict(old: StepRow | None, new: StepRow | None) -> Verdict:
    if not (old and new):
        return "gone" if old else "new"
    if min(old.count, new.count) < LEAST_CALLS:
        return "too few calls"
    if (new.p25_ms or 0) > MARGIN * (old.p75_ms or 0) + 0.01:
        return "slower"
    return "faster" if (old.p25_ms or 0) > MARGIN * (new.p75_ms or 0) + 0.01 else "within noise"


def _typical(step: StepRow | None) -> float | None:
    return None if step is None else step.p50_ms or step.first_ms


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
