"""The records of collective ops, one from each task, to barriers and transfers."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from launcher.records.events import Op, Transfer

ALL_REDUCE = "AllReduce"  # a shared step's sum, which TensorFlow knows only as a callback
_KINDS = (ALL_REDUCE, "CollectiveReduce", "CollectiveGather", "CollectiveBcast", "CollectiveAllToAll")
_CLOCK_SLACK_US = 500
SizeOf = Callable[[str, int], int | None]  # of an op's output, given its name and when it ran


class Barrier(NamedTuple):
    """One collective: when each task arrived at it."""

    name: str
    arrivals: dict[str, int]
    is_whole: bool = True  # Not if some task's record began before its trace did, or ended after it.

    @property
    def last(self) -> str:
        return max(self.arrivals, key=self.arrivals.__getitem__)


def is_collective(kind: str) -> bool:
    return kind.startswith(_KINDS)


def collectives(ops: Iterable[Op], size_of: SizeOf) -> tuple[list[Transfer], list[Barrier]]:
    """The transfers and barriers of the collectives. Data moves only once the last task has arrived."""
    transfers, barriers = [], []
    for ring, is_whole in _groups(ops):
        name, arrival = ring[0].name, max(op.start for op in ring)
        barriers.append(Barrier(name, {op.task: op.start for op in ring}, is_whole))
        if not is_whole:
            continue
        sizes = [*(op.bytes for op in ring), *(size_of(op.name, arrival) for op in ring)]
        output = next((size for size in sizes if size is not None), None)
        for sender, receiver, outputs in _traffic(ring):
            size, start = None if output is None else round(outputs * output), min(arrival, receiver.end)
            transfers.append(
                Transfer(sender.task, receiver.task, name, start, receiver.end, size, "collective")
            )
    return transfers, barriers


def _groups(ops: Iterable[Op]) -> Iterator[tuple[list[Op], bool]]:
    groups: dict[str, list[dict[str, Op]]] = defaultdict(list)
    for op in sorted((op for op in ops if is_collective(op.type)), key=lambda op: op.start):
        named = groups[re.sub("Bcast(Send|Recv)", "Bcast", op.name)]
        group = named[-1] if named else {}
        first_end = min((each.end for each in group.values()), default=0)
        if op.task in group and op.start < group[op.task].end:  # An async op leaves several records.
            group[op.task].end = max(op.end, group[op.task].end)
        elif group and op.task not in group and op.start <= first_end + _CLOCK_SLACK_US:
            group[op.task] = op
        else:
            named.append({op.task: op})
    is_shared = any(len(group) > 1 for named in groups.values() for group in named)
    for named in groups.values():
        most = max(2, *map(len, named))
        for group in named if is_shared else ():
            yield (
                [group[task] for task in sorted(group, key=lambda task: (len(task), task))],
                len(group) == most,
            )


def _traffic(ring: list[Op]) -> list[tuple[Op, Op, float]]:
    """Who sends to whom, and how many times the size of the op's output."""
    kind, count = ring[0].type, len(ring)
    if "Bcast" in kind:
        pairs = itertools.permutations(ring, 2)
        return [(one, other, 1) for one, other in pairs if "Send" in one.type]
    if "AllToAll" in kind:
        return [(one, other, 1 / count) for one, other in itertools.permutations(ring, 2)]
    # Each passes on every piece but one: once to gather, once to reduce and scatter, and twice to do both.
    piece = 1 if "Scatter" in kind else 1 / count if "Gather" in kind else 2 / count
    return [(one, other, piece * (count - 1)) for one, other in zip(ring, [*ring[1:], ring[0]], strict=True)]
