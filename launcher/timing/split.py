"""One call's time, as its caller sees it: each instant belongs to one part."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from launcher.records.events import Op, Transfer
from launcher.timing.samples import Sample, is_for_input
from launcher.timing.stretches import covered


class Split(NamedTuple):
    """Milliseconds in each part. An instant that is in two parts counts for the one listed first."""

    compute: float
    input: float
    communication: float
    peers: float
    overhead: float

    def times(self, factor: float) -> "Split":
        return Split(*(part * factor for part in self))

    def fitted(self, untraced_ms: float, input_ms: float) -> "Split":
        """The split scaled to an untraced call of this length, which waited `input_ms` or more for input."""
        traced_ms = sum(self)
        if untraced_ms >= traced_ms:
            waited = self.input * untraced_ms / traced_ms
        else:  # Tracing doesn't lengthen a wait, but a prefetched one shrinks as the rest grows.
            waited = untraced_ms - (traced_ms - self.input)
        rest = self._replace(input=0)
        left_ms = untraced_ms - (waited := min(untraced_ms, max(waited, input_ms)))
        # Most of what tracing adds falls between the ops.
        rest = rest._replace(overhead=max(0, rest.overhead - max(0, sum(rest) - left_ms)))
        rest = rest.times(left_ms / sum(rest)) if sum(rest) else rest._replace(overhead=left_ms)
        return rest._replace(input=waited)


def of_samples(samples: Sequence[Sample], peers: Set[str]) -> Split:
    """The mean split of a call. `peers` run steps of their own, so their work is not this step's."""
    sums = [0] * len(Split._fields)
    for sample in samples:
        others = peers if sample.source == "profiler" else ()
        waits = [op for op in sample.waits if op.task not in others]
        late = [
            Op("", "", "", max(sample.start, each.arrivals[sample.owner]), each.arrivals[each.last])
            for each in sample.barriers
            if sample.owner in each.arrivals
        ]
        parts: list[Sequence[Op | Transfer]] = [
            [op for op in sample.ops if op.task not in others],
            [*filter(is_for_input, waits), *(op for op in sample.moved_maps if op.task not in others)],
            [each for each in sample.transfers if each.destination not in others],
            waits + late,
        ]
        stretches: list[Op | Transfer] = []
        before = 0
        for at, part in enumerate(parts):
            stretches += part
            so_far = covered(stretches) if part else before
            sums[at], before = sums[at] + so_far - before, so_far
        sums[-1] += max(0, sample.length - before)
    return Split(*sums).times(1 / sum(sample.calls for sample in samples) / 1000)
