"""Filling in the part of a report that comes from traces."""

from collections.abc import Iterator

from launcher.text import listing, short_name
from launcher.timing.breakdown import Breakdown, grouped
from launcher.timing.model import Report, TracedStep
from launcher.timing.samples import Sample

_MOST_OPS, _MOST_SCOPES = 300, 50
_FIRST_CALL_WEIGHT = 0.1


def breakdowns(report: Report, samples: list[Sample]) -> list[Breakdown]:
    """The main step first: the one whose traced work, times its count, is greatest."""
    counts = {step.name: step.count for step in report.steps}

    def weight(step: Breakdown) -> float:
        return step.busy_ms * counts.get(step.step, 1) * (1 if step.is_warm else _FIRST_CALL_WEIGHT)

    by_step = grouped((sample for sample in samples if sample.ops), lambda sample: sample.step)
    chosen: list[Breakdown] = []
    for step in sorted(map(Breakdown, by_step.values()), key=weight, reverse=True):
        # A span and the function that it calls hold the same ops.
        if not any(_share_ops(step, other) for other in chosen):
            chosen.append(step)
    return chosen


def fill_in(report: Report, steps: list[Breakdown]) -> None:
    main = steps[0]
    report.traced_step = TracedStep(main.step, main.typical.source, main.calls, round(main.mean_ms, 4))
    stragglers = main.stragglers()
    for task in report.tasks:
        if shares := main.shares.get(task.name):
            task.compute_ms, task.transfer_ms = (round(share * main.mean_ms, 4) for share in shares)
            task.idle_ms = round(max(0, 1 - sum(shares)) * main.mean_ms, 4)
            task.straggler = task.name in stragglers
    # Set-up that ran once would crowd out the steps.
    ops = [op for step in steps if step.is_warm or not main.is_warm for op in step.ops]
    report.ops = sorted(ops, key=lambda op: -op.total_ms)[:_MOST_OPS]
    report.scopes = main.scopes()[:_MOST_SCOPES]
    report.transfers = main.transfers
    report.critical_path = main.path_rows()
    report.notes += _limits(report, main)


def _share_ops(one: Breakdown, other: Breakdown) -> bool:
    if "session" in (one.typical.source, other.typical.source):
        return False
    return any(a.start < b.end and b.start < a.end for a in one.samples for b in other.samples)


def _limits(report: Report, main: Breakdown) -> Iterator[str]:
    if not main.is_warm:
        yield "Only a first call was traced, and it includes warming up."
    if unseen := [short_name(task.name) for task in report.tasks if task.compute_ms is None]:
        yield f"No op times for {listing(unseen)}: not part of the traced step, or not profiled."
    if any(each.bytes is None for sample in main.samples for each in sample.transfers):
        yield "The profiler has no size for some transfers (tiny or eager ones); bytes leave them out."
    if main.path.inferred:
        yield "In loops and eager code, the critical path follows the order of events, not the graph."
    if main.typical.calls > 1:
        yield "Calls overlap, so the split is of their joint time, divided by their number."
    if main.typical.returned_early:
        yield (
            f"{main.step} returns before its remote work ends: the split has that work, the step times "
            "do not. Put the call and the use of its result in one launcher.span()."
        )
    if main.typical.truncated:
        yield "The step has more ops than a trace holds; the rest count as idle time."
