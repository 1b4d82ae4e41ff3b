"""The one model of a traced step, whichever way it was traced."""

import bisect
import functools
import re
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from msgspec.structs import replace

from launcher.records.events import Graph, Interval, Op, Transfer
from launcher.records.op_names import MOVED_MAP_TYPE
from launcher.timing.collectives import Barrier, SizeOf, collectives, is_collective
from launcher.timing.stretches import covered

_FOR_INPUT = re.compile(r"IteratorGetNext|QueueDequeue")
_FOR_PEERS = re.compile(r"QueueEnqueue|BarrierTake|AccumulatorTake|MutexLock")
_STANDS_IN = re.compile(r"RemoteCall|_(Host)?(Recv|Send)")
_CALLING = re.compile(r"(Stateful)?PartitionedCall|(Stateless)?(While|If|Case)$")
Timed = TypeVar("Timed", Op, Transfer, Interval)


@dataclass(slots=True)
class Sample:
    """One call of a step, or several that overlap. Times are microseconds on the launcher's clock."""

    step: str
    source: Literal["session", "profiler"]
    owner: str  # the task that made the call
    call: int
    start: int
    end: int
    tasks: frozenset[str]  # those whose work would have been seen
    inputs: dict[str, list[str]]
    graph: Graph | None = None
    is_warm: bool = True
    calls: int = 1
    last_start: int = 0  # of the last of the calls
    truncated: bool = False
    used_gpu: bool = False
    lacks_tasks: bool = False  # Some task may have worked unseen.
    returned_early: bool = False  # then `end` is when its work ended
    ops: list[Op] = field(default_factory=list)
    waits: list[Op] = field(default_factory=list)
    moved_maps: list[Op] = field(default_factory=list)  # of the input pipeline, which run beside the step
    transfers: list[Transfer] = field(default_factory=list)
    barriers: list[Barrier] = field(default_factory=list)
    gap: "Sample | None" = None  # until the next step
    stages: dict[str, int] | None = None  # of tf.data, in the whole window

    @property
    def length(self) -> int:
        return max(1, self.end - self.start)


class Activity:
    """What happened in a trace, sorted into work, waiting and transfers."""

    def __init__(self, ops: list[Op], transfers: list[Transfer], size_of: SizeOf) -> None:
        rings, self.barriers = collectives(ops, size_of)
        self.transfers = [each for each in (*transfers, *rings) if each.source != each.destination]
        self.waits = [op for op in ops if _role(op.type) == "waits"]
        self.moved_maps = [op for op in ops if _role(op.type) == "prepares"]
        self.ops = _working(ops, self.waits)

    def distribute(self, samples: list[Sample]) -> None:
        """Gives each sample the ops, transfers and barriers within it. The samples are in order of time."""
        ends = [sample.end for sample in samples]

        def overlapping(start: int, end: int) -> list[Sample]:
            first = last = bisect.bisect_left(ends, start)
            while last < len(samples) and samples[last].start <= end:
                last += 1
            return samples[first:last]

        for op in self.ops:
            for sample in overlapping(op.start, op.end):
                sample.ops.append(_clipped(op, sample))
        for op in self.waits:
            for sample in overlapping(op.start, op.end):
                sample.waits.append(_clipped(op, sample))
        for op in self.moved_maps:
            for sample in overlapping(op.start, op.end):
                sample.moved_maps.append(_clipped(op, sample))
        for transfer in self.transfers:
            # To one sample, or its bytes would count twice. A peer may end a collective in our next step.
            end = transfer.start if transfer.key == "collective" else transfer.end
            for sample in overlapping(transfer.start, end)[:1]:
                sample.transfers.append(_clipped(transfer, sample))
        for barrier in self.barriers:
            for sample in overlapping(barrier.arrivals[barrier.last], barrier.arrivals[barrier.last]):
                sample.barriers += [barrier] * barrier.is_whole
                sample.lacks_tasks |= not barrier.is_whole and sample.owner in barrier.arrivals


def is_for_input(wait: Op) -> bool:
    # SyncReplicasOptimizer holds its workers back with a queue.
    return bool(_FOR_INPUT.search(wait.type)) and "sync_replicas" not in wait.name


def shifted(timed: Timed, offset_us: int) -> Timed:
    return replace(timed, start=timed.start - offset_us, end=timed.end - offset_us) if offset_us else timed


def _clipped(timed: Timed, sample: Sample) -> Timed:
    if sample.start <= timed.start and timed.end <= sample.end:
        return timed
    return replace(timed, start=max(timed.start, sample.start), end=min(timed.end, sample.end))


def _working(ops: list[Op], waits: list[Op]) -> list[Op]:
    """The ops that compute: no waits, and no calls whose own ops are listed."""
    working = sorted((op for op in ops if _role(op.type) == "works"), key=_place)
    calls = [op for op in ops if _role(op.type) == "calls"]
    known = sorted(working + waits, key=_place) if calls else []

    def is_compiled(call: Op) -> bool:
        """Whether XLA ran the call. Then it has no ops of its own, and those within it ran beside it."""
        first, last = (
            bisect.bisect_left(known, (call.task, at), key=_place) for at in (call.start, call.end)
        )
        return covered(op for op in known[first:last] if op.end <= call.end) < (call.end - call.start) / 2

    return working + list(filter(is_compiled, calls))


def _place(op: Op) -> tuple[str, int]:
    return op.task, op.start


@functools.lru_cache(maxsize=10_000)
def _role(kind: str) -> str:
    if _STANDS_IN.match(kind) or is_collective(kind):
        return "told by transfers"
    if kind == MOVED_MAP_TYPE:
        return "prepares"
    if _FOR_INPUT.search(kind) or _FOR_PEERS.search(kind):
        return "waits"
    return "calls" if _CALLING.match(kind) else "works"
