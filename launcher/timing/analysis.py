"""Filling in the part of a report that comes from traces."""

import bisect
from collections.abc import Iterator, Mapping

from launcher.records.op_names import OTHERS
from launcher.text import listing, short_name
from launcher.timing.breakdown import Breakdown, grouped
from launcher.timing.model import Report, TracedStep
from launcher.timing.samples import Sample
from launcher.timing.steps import StepBook

_MOST_OPS, _MOST_SCOPES, _MOST_LAYERS = 300, 50, 200
_FIRST_CALL_WEIGHT = 0.1
_MINOR_SHARE = 0.2


def breakdowns(book: StepBook, samples: list[Sample]) -> dict[str, Breakdown]:
    tallies = book.by_name()
    by_step = grouped((sample for sample in samples if sample.ops or sample.waits), lambda each: each.step)
    return {name: Breakdown(own, tallies.get(name), book.peers) for name, own in by_step.items()}


def ranked(book: StepBook, steps: Mapping[str, Breakdown]) -> list[Breakdown]:
    """The traced steps, ranked by their work times their count. The first is the main step."""

    def weight(step: Breakdown) -> float:
        count = step.tally.count if step.tally and step.is_warm else 1
        return step.busy_ms * count * (1 if step.is_warm else _FIRST_CALL_WEIGHT)

    # Set-up must not pass for a loop that could not be traced.
    untraced_us = [
        tally.in_loop.total
        for name, tally in book.by_name().items()
        if name not in (*steps, OTHERS) and tally.kind != "span" and tally.thread != "helper"
    ]
    own = [step for step in steps.values() if not (step.tally and step.tally.thread == "helper")]
    traced_us = sum(step.tally.in_loop.total if step.tally else step.traced_ms * 1000 for step in own)
    if traced_us < _MINOR_SHARE * max(untraced_us, default=0):
        return []
    chosen: list[Breakdown] = []
    for step in sorted(own, key=weight, reverse=True):
        # A span and the function that it calls hold the same ops.
        if any(sample.ops for sample in step.samples) and not any(_share_ops(step, each) for each in chosen):
            chosen.append(step)
    return chosen


def fill_in(report: Report, steps: list[Breakdown]) -> None:
    main = steps[0]
    report.traced_step = TracedStep(main.step, main.typical.source, main.calls, round(main.mean_ms, 4))
    if main.mean_ms < main.traced_ms:
        report.traced_step.traced_ms = round(main.traced_ms, 4)
    stragglers = main.stragglers()
    for task in report.tasks:
        if shares := main.shares.get(task.name):
            task.compute_ms, task.transfer_ms = (round(share * main.mean_ms, 4) for share in shares)
            task.idle_ms = round(max(0, 1 - sum(shares)) * main.mean_ms, 4)
            task.straggler = task.name in stragglers
    # Set-up that ran once would crowd out the steps.
    ops = [(op, step) for step in steps if step.is_warm or not main.is_warm for op in step.ops]
    ops.sort(key=lambda each: -each[0].total_ms)
    report.ops = [step.in_users_terms(op) for op, step in ops[:_MOST_OPS]]
    report.ops_left_out = len(ops) - len(report.ops)
    report.layers = main.layer_rows[:_MOST_LAYERS]
    report.scopes = main.scopes()[:_MOST_SCOPES]
    report.transfers = main.transfers
    report.critical_path = main.path_rows()
    report.notes += _limits(report, main)


def _share_ops(one: Breakdown, other: Breakdown) -> bool:
    if "session" in (one.typical.source, other.typical.source):
        return False
    for sample in one.samples:
        after = bisect.bisect(other.samples, sample.start, key=lambda each: each.end)
        if after < len(other.samples) and other.samples[after].start < sample.end:
            return True
    return False


def _limits(report: Report, main: Breakdown) -> Iterator[str]:
    if main.typical.used_gpu:
        yield (
            "GPU kernels are not in the traces. The times of ops, layers and compute may be only those of "
            "starting kernels, so no finding is drawn from them."
        )
    if not main.is_warm:
        yield "Only a first call was traced, and it includes warming up."
    if unseen := [short_name(task.name) for task in report.tasks if task.compute_ms is None]:
        yield f"No op times for {listing(unseen)}: not part of the traced step, or not profiled."
    if any(each.bytes is None for sample in main.samples for each in sample.transfers):
        yield "The profiler has no size for some transfers (tiny, eager or of varying shape)."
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
        yield "The trace holds only a part of the step; the rest counts as idle time, or is left out."
    if main.is_warm and main.tally and main.tally.knows_states and not main.tally.untraced:
        yield f"Hardly a call of {main.step} ran untraced, so its times include the cost of tracing."
    if len(main.layer_rows) > _MOST_LAYERS:
        yield f"Only the {_MOST_LAYERS} slowest layers are listed."
