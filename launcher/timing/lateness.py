"""Which task keeps the others waiting at collectives, and whether its input is the cause."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from launcher.records.events import Op
from launcher.timing.samples import Sample, is_for_input
from launcher.timing.stretches import covered


class Lateness(NamedTuple):
    """The shares of a call in which all other tasks wait for one straggler."""

    own: float
    for_input: float  # because it waited longer for its batch than they did


def of_samples(samples: Sequence[Sample]) -> dict[str, Lateness]:
    """Each task's median lateness. Tasks that take turns at being last are not late."""
    calls: dict[str, list[Lateness]] = defaultdict(list)
    for sample in samples:
        # Workers also meet between steps, as when they ask each other whether all have a batch.
        parts = [sample, *([sample.gap] if sample.gap and sample.gap.barriers else [])]
        length = sum(part.length for part in parts)
        late_us = {task: _kept_waiting_us(parts, task) for task in sample.tasks}
        input_us = {task: _input_us(sample, task) for task in sample.tasks}
        for task in sample.tasks:
            others = sample.tasks - {task}
            net_us = max(0, late_us[task] - max((late_us[each] for each in others), default=0))
            longer_us = max(0, input_us[task] - max((input_us[each] for each in others), default=0))
            excused_us = min(net_us, longer_us)
            calls[task].append(Lateness(min(1, (net_us - excused_us) / length), min(1, excused_us / length)))
    return {
        task: Lateness(*map(statistics.median_low, zip(*own, strict=True))) for task, own in calls.items()
    }


def _kept_waiting_us(parts: Sequence[Sample], task: str) -> int:
    """The idle time of the others, from the last but one's arrival at a collective until this task's."""
    barriers = [each for part in parts for each in part.barriers if each.last == task]
    arrived = {name for each in barriers for name in each.arrivals} - {task}
    working = [op for part in parts if arrived for op in (*part.ops, *part.moved_maps) if op.task in arrived]
    waits = [Op(task, "", "", *sorted(each.arrivals.values())[-2:]) for each in barriers]
    return covered([*waits, *working]) - covered(working)


def _input_us(sample: Sample, task: str) -> int:
    parts = [sample, *([sample.gap] if sample.gap else [])]
    return covered(
        op
        for part in parts
        for op in (*filter(is_for_input, part.waits), *part.moved_maps)
        if op.task == task
    )
