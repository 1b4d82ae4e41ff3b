"""The one model of a traced step, whichever way it was traced."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from launcher.events import Op, Transfer
from launcher.timing.stretches import covered

# These spend their time waiting for other tasks, which is idle time.
_WAITING = re.compile(
    r"QueueDequeue|QueueEnqueue|BarrierTake|AccumulatorTake|MutexLock|RemoteCall|_(Host)?(Recv|Send)"
)
_CALLING = re.compile(r"(Stateful)?PartitionedCall|(Stateless)?(While|If|Case)$")
_CLOCK_SLACK_US = 500


class Meeting(NamedTuple):
    """One collective: when each task arrived at it."""

    name: str
    arrivals: dict[str, int]

    @property
    def last(self) -> str:
        return max(self.arrivals, key=self.arrivals.__getitem__)


@dataclass
class Sample:
    """One call of a step, or several that overlap. Times are microseconds on the launcher's clock."""

    step: str
    source: Literal["session", "profiler"]
    owner: str  # the task that made the call
    call: int
    start: int
    end: int
    tasks: set[str]  # those whose work would have been seen
    inputs: dict[str, list[str]]
    calls: int = 1
    last_start: int = 0  # of the last of the calls
    truncated: bool = False
    returned_early: bool = False  # then `end` is when its work ended
    ops: list[Op] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    meetings: list[Meeting] = field(default_factory=list)

    @property
    def length(self) -> int:
        return max(1, self.end - self.start)


def working_ops(ops: list[Op]) -> list[Op]:
    """Without the ops that wait, and without calls whose own ops are listed."""
    roles = {kind: _role(kind) for kind in {op.type for op in ops}}
    working = sorted((op for op in ops if roles[op.type] == "works"), key=lambda op: (op.task, op.start))

    def is_compiled(call: Op) -> bool:
        """Then it has no ops of its own, and whatever falls within it only ran beside it."""
        first, last = (
            bisect.bisect_left(working, (call.task, when), key=lambda op: (op.task, op.start))
            for when in (call.start, call.end)
        )
        return covered(op for op in working[first:last] if op.end <= call.end) < (call.end - call.start) / 2

    return working + [op for op in ops if roles[op.type] == "calls" and is_compiled(op)]


def collectives(ops: Iterable[Op], sizes: dict[str, int]) -> tuple[list[Transfer], list[Meeting]]:
    """A collective moves data only once the last task has arrived; until then the others are idle."""
    groups: dict[str, list[dict[str, Op]]] = defaultdict(list)
    for op in sorted((op for op in ops if is_collective(op.type)), key=lambda op: op.start):
        group = groups[op.name][-1] if groups[op.name] else {}
        if op.task in group and op.start < group[op.task].end:  # An async op leaves several records.
            group[op.task].end = max(op.end, group[op.task].end)
        elif (
            group
            and op.task not in group
            and op.start <= min(each.end for each in group.values()) + _CLOCK_SLACK_US
        ):
            group[op.task] = op
        else:
            groups[op.name].append({op.task: op})
    transfers, meetings = [], []
    for group in (group for named in groups.values() for group in named if len(group) > 1):
        ring = [group[task] for task in sorted(group, key=lambda task: (len(task), task))]
        name, arrival = ring[0].name, max(op.start for op in ring)
        meetings.append(Meeting(name, {op.task: op.start for op in ring}))
        # In a ring, each task passes on all but its own share: once to gather, twice to reduce.
        passes = 2 if "Reduce" in ring[0].type else 1
        size = round(passes * sizes[name] * (len(ring) - 1) / len(ring)) if name in sizes else None
        for sender, receiver in zip(ring, [*ring[1:], ring[0]], strict=True):
            start = min(arrival, receiver.end)
            transfers.append(
                Transfer(sender.task, receiver.task, name, start, receiver.end, size, "collective")
            )
    return transfers, meetings


def is_collective(kind: str) -> bool:
    return kind.startswith(("CollectiveReduce", "CollectiveGather", "CollectiveBcast", "CollectiveAllToAll"))


def _role(kind: str) -> str:
    if _WAITING.match(kind) or is_collective(kind):
        return "waits"
    return "calls" if _CALLING.match(kind) else "works"
