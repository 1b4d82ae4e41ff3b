"""A script counts its steps from 1 in each incarnation. Charts and TensorBoard go on from the last one."""

from collections import Counter

from msgspec.structs import replace

from launcher.records.events import Resumed, Steps


class Numbering:
    """The offsets of one task's step numbers."""

    def __init__(self) -> None:
        self._bases: Counter[str] = Counter()  # by step: where its training last began
        self._before: Counter[str] = Counter()  # by step: where earlier incarnations ended
        self._skipped: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._metrics_before: Counter[str] = Counter()
        self._metrics: Counter[str] = Counter()

    def restart(self) -> None:
        for step in {*self._calls, *self._skipped}:
            offset = self._offset(step)
            self._bases[step], self._before[step] = offset - self._skipped[step], offset + self._calls[step]
        self._skipped, self._calls, self._metrics_before = Counter(), Counter(), self._metrics.copy()

    def skip(self, event: Resumed) -> None:
        self._skipped[event.step] += event.calls

    def continued(self, batch: Steps) -> Steps:
        self._calls.update({each.name: len(each.micros) for each in batch.calls if each.thread != "helper"})
        # Other metrics are at the count of the most called step, or with no steps at their own.
        most = max(map(self._offset, {*self._before, *self._skipped}), default=0)
        renumbered = {}
        for name, steps in batch.metric_steps.items():
            owner = batch.metric_owners.get(name)
            offset = self._offset(owner) if owner else most or self._metrics_before[name]
            renumbered[name] = [offset + step for step in steps]
            self._metrics[name] = max(renumbered[name], default=self._metrics[name])
        return replace(batch, metric_steps=renumbered)

    def _offset(self, step: str) -> int:
        """What to add to a step's numbers. After a snapshot, they go on as if there had been no fault."""
        return self._bases[step] + self._skipped[step] if self._skipped[step] else self._before[step]
