"""How far each step was shared among the workers."""

import statistics
from collections.abc import Mapping

from msgspec.structs import replace

from launcher.records.events import Repeated, Sharing
from launcher.timing.breakdown import Breakdown, grouped
from launcher.timing.steps import StepBook
from launcher.timing.stretches import covered

_LEAST_ALONE_SHARE, _LEAST_ALONE_US = 0.1, 2000


class SharingBook:
    def __init__(self) -> None:
        self._steps: dict[str, Sharing] = {}

    def add(self, event: Sharing) -> None:
        """Keeps the event of each step's largest batch, since an epoch's last batch is short."""
        known = self._steps.get(event.step)
        if not known or event.rows >= known.rows or event.workers != known.workers:
            self._steps[event.step] = event

    def as_reported(self, step: str) -> Sharing:
        return self._steps[step]

    @property
    def steps(self) -> set[str]:
        """The names of the steps that ran as partitioned graphs."""
        return {name for name, event in self._steps.items() if not event.reason}

    def ranked(self, book: StepBook, traced: Mapping[str, Breakdown]) -> list[tuple[Sharing, int]]:
        """Each step with its microseconds, longest first. First calls count only if no step ran twice."""
        tallies = {name: tally for name, tally in book.by_name().items() if name in self._steps}
        micros = {name: tally.in_loop.total for name, tally in tallies.items()}
        if not any(micros.values()):
            micros = {name: tally.total_us for name, tally in tallies.items()}
        timed = [
            (_with_lead_only_ops(event, traced.get(name)), micros.get(name, 0))
            for name, event in self._steps.items()
        ]
        return sorted(timed, key=lambda each: -each[1])


def _with_lead_only_ops(event: Sharing, step: Breakdown | None) -> Sharing:
    """The event, corrected by the traced time of ops that only the lead ran, which no estimate knows."""
    if event.reason or not (step and step.is_whole and step.typical.barriers) or step.typical.used_gpu:
        return event
    elsewhere = {op.name for sample in step.samples for op in sample.ops if op.task != sample.owner}
    shares = []
    for sample in step.samples:
        alone_us = covered(op for op in sample.ops if op.name not in elsewhere)
        all_us = sum(map(covered, grouped(sample.ops, lambda op: op.task).values()))
        shares.append(alone_us / all_us if alone_us >= _LEAST_ALONE_US * sample.calls else 0)
    if not elsewhere or (share := statistics.median_low(shares)) < _LEAST_ALONE_SHARE:
        return event
    ops = [op for op in step.ops if op.name not in elsewhere]
    scale = share / sum(op.total_ms for op in ops)
    repeated = [
        Repeated(op.name, op.type, step.layers.source(op.name) or "", op.total_ms * scale) for op in ops
    ]
    by_name = {each.op: each for each in repeated}
    for each in event.repeated:
        measured = by_name[each.op].share if each.op in by_name else 0
        by_name[each.op] = replace(each, share=each.share * (1 - share) + measured)
    largest = sorted(by_name.values(), key=lambda each: -each.share)
    return replace(event, shared_share=event.shared_share * (1 - share), repeated=largest)
