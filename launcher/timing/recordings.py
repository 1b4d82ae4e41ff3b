"""Session traces and profiler windows to Samples, with each host's clock corrected."""

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from launcher.events import Interval, Op, Planned, Profile, Trace, Transfer
from launcher.timing.samples import Sample, collectives, working_ops

NO_STEP = "(eager ops)"
MOST_OPS = {"off": 0, "sample": 300_000, "all": 2_000_000}
_RECEIVING_NODE = re.compile(r"_S\d+$")
_CLOCK_SLACK_US = 1000
_Timed = TypeVar("_Timed", Op, Transfer, Interval)


class Recordings:
    def __init__(self) -> None:
        self.room = MOST_OPS["sample"]
        self.dropped = False
        self._traces: list[Trace] = []
        self._windows: dict[tuple[int, int], list[Profile]] = defaultdict(list)

    def add(self, event: Trace | Profile, attempt: int, offset_us: Callable[[str], int]) -> None:
        """Corrected now, with the offsets that held when it was recorded."""
        window = (attempt, event.window) if isinstance(event, Profile) else None
        if self.room <= 0 and window not in self._windows:
            self.dropped = True
            return
        self.room -= len(event.ops) + 1
        own_us = offset_us(event.task)
        ops = [_shifted(op, offset_us(op.task)) for op in event.ops]
        if isinstance(event, Trace):
            transfers = _corrected_transfers(event.transfers, ops, offset_us)
            self._traces.append(
                replace(event, ops=ops, transfers=transfers, interval=_shifted(event.interval, own_us))
            )
        else:
            self._windows[attempt, event.window].append(
                replace(
                    event,
                    end=event.end - own_us,
                    ops=ops,
                    sends=[_shifted(each, own_us) for each in event.sends],
                    receives=[_shifted(each, own_us) for each in event.receives],
                    intervals=[_shifted(each, own_us) for each in event.intervals],
                )
            )

    def samples(self, tasks: Sequence[Planned]) -> list[Sample]:
        found = [_of_trace(trace, tasks) for trace in self._traces]
        _restore_lost_transfers(found)
        lead = next((task.name for task in tasks if task.lead), "")
        for profiles in self._windows.values():
            found += _of_window(profiles, lead)
        return sorted(found, key=lambda sample: sample.start)


def _shifted(timed: _Timed, offset_us: int) -> _Timed:
    return replace(timed, start=timed.start - offset_us, end=timed.end - offset_us) if offset_us else timed


def _corrected_transfers(
    transfers: list[Transfer], ops: list[Op], offset_us: Callable[[str], int]
) -> list[Transfer]:
    corrected = [_shifted(each, offset_us(each.destination)) for each in transfers]
    skewed = [
        each
        for each in corrected
        if abs(offset_us(each.source) - offset_us(each.destination)) > _CLOCK_SLACK_US
    ]
    made: dict[tuple[str, str], list[int]] = defaultdict(list)
    for op in ops if skewed else ():
        made[op.task, op.name].append(op.end)
    # TensorFlow takes the start from the sender's clock, so the producer's end has to stand in for it.
    for each in skewed:
        each.start = max(
            (end for end in made[each.source, each.tensor] if end <= each.end), default=each.start
        )
    return corrected


def _of_trace(trace: Trace, tasks: Sequence[Planned]) -> Sample:
    call, ops, transfers = trace.interval, trace.ops, trace.transfers
    for task in (task.name for task in tasks if task.run == "attached"):
        # Its clock could not be measured, but it did this work during the call.
        if own := [op for op in ops if op.task == task]:
            late_us, early_us = max(op.end for op in own) - call.end, min(op.start for op in own) - call.start
            if late_us > 0 or early_us < 0:
                offset_us = (late_us + early_us) // 2
                ops = [_shifted(op, offset_us * (op.task == task)) for op in ops]
                transfers = [_shifted(each, offset_us * (each.destination == task)) for each in transfers]
    seen = {trace.task, *(op.task for op in ops), *(task.name for task in tasks if task.run != "script")}
    inputs = {
        name: [each if each in trace.inputs else _RECEIVING_NODE.sub("", each) for each in names]
        for name, names in trace.inputs.items()
    }
    sample = Sample(call.step, "session", trace.task, call.call, call.start, call.end, seen, inputs)
    sample.last_start, sample.truncated = call.start, trace.truncated
    _deal_out([sample], ops, transfers, {})
    return sample


def _restore_lost_transfers(samples: list[Sample]) -> None:
    """TensorFlow turns its transfer log on without waiting, so early ones may be missing from a trace.

    Where a tensor was made on one task and used on another, another call of the step stands in.
    """
    known: dict[tuple[str, str], dict[tuple[str, str], Transfer]] = defaultdict(dict)
    for sample in samples:
        known[sample.owner, sample.step] |= {
            (each.destination, each.tensor): each for each in sample.transfers
        }
    for sample in samples:
        usual = known[sample.owner, sample.step]
        missing = set(usual) - {(each.destination, each.tensor) for each in sample.transfers}
        for task, tensor in sorted(missing):
            model = usual[task, tensor]
            made = [op.end for op in sample.ops if op.name == tensor and op.task == model.source]
            used = [
                op.start for op in sample.ops if op.task == task and tensor in sample.inputs.get(op.name, ())
            ]
            if used:
                start = min(*used, *made) if made else max(sample.start, min(used) - model.end + model.start)
                end = min(*used, start + model.end - model.start)
                sample.transfers.append(replace(model, start=start, end=end))


def _of_window(profiles: list[Profile], lead: str) -> Iterator[Sample]:
    ops = [op for profile in profiles for op in profile.ops]
    intervals = [interval for profile in profiles for interval in profile.intervals]
    inputs = {name: names for profile in profiles for name, names in profile.inputs.items()}
    sizes = {name: size for profile in profiles for name, size in profile.sizes.items()}
    transfers = list(_paired(profiles, lead, sizes))
    seen = {profile.task for profile in profiles}
    cut_off = min((profile.end for profile in profiles if profile.truncated), default=None)
    if ops and not intervals:
        intervals = [Interval(NO_STEP, 1, min(op.start for op in ops), max(op.end for op in ops))]
    by_step: dict[str, list[Sample]] = defaultdict(list)
    for call in sorted(intervals, key=lambda interval: interval.start):
        samples = by_step[call.step]
        if samples and cut_off is not None and call.end > cut_off:
            continue
        # Overlapping calls cannot be told apart. First calls stay by themselves, since they warm up.
        if samples and call.start < samples[-1].end and samples[-1].call > 1:
            samples[-1].calls += 1
            samples[-1].end = max(call.end, samples[-1].end)
        else:
            samples.append(Sample(call.step, "profiler", lead, call.call, call.start, call.end, seen, inputs))
        samples[-1].last_start = call.start
        samples[-1].truncated = cut_off is not None and call.end > cut_off
    graph_ops = sorted((op for op in working_ops(ops) if op.name in inputs), key=lambda op: op.start)
    for samples in by_step.values():
        _await_remote_work(samples, intervals, graph_ops)
        _deal_out(samples, ops, transfers, sizes)
        yield from samples


def _await_remote_work(samples: list[Sample], intervals: list[Interval], graph_ops: list[Op]) -> None:
    """A function that is called on a remote device returns at once. Its sample lasts until its ops end."""
    starts = sorted(interval.start for interval in intervals)
    for sample in samples:
        later = starts[bisect.bisect(starts, sample.last_start) :]
        limit = later[0] if later else math.inf
        first, last = (
            bisect.bisect_left(graph_ops, at, key=lambda op: op.start) for at in (sample.start, limit)
        )
        remote = [op.end for op in graph_ops[first:last] if op.task != sample.owner]
        end = int(min(limit, max(remote, default=0)))
        if sample.calls == 1 and end > sample.end + sample.length + _CLOCK_SLACK_US:
            sample.end, sample.returned_early = end, True


def _paired(profiles: list[Profile], lead: str, sizes: dict[str, int]) -> Iterator[Transfer]:
    """Each process records its own end of a transfer. A receive belongs to the last send before it."""
    sends: dict[tuple[str, str], list[Transfer]] = defaultdict(list)
    for profile in profiles:
        for send in profile.sends:
            ends = replace(send, source=profile.task, destination=send.destination or lead)
            sends[ends.key, ends.destination].append(ends)
    for queue in sends.values():
        queue.sort(key=lambda send: send.start)
    for profile in profiles:
        for receive in sorted(profile.receives, key=lambda receive: receive.end):
            queue = sends[receive.key, profile.task]
            if position := bisect.bisect(queue, receive.end + _CLOCK_SLACK_US, key=lambda send: send.start):
                # The slack is for clocks alone: a send that surely came first is preferred.
                position = bisect.bisect(queue, receive.end, key=lambda send: send.start) or position
                send = queue.pop(position - 1)
                start = min(receive.end, max(send.start, receive.start))
                yield replace(
                    send, start=start, end=receive.end, bytes=receive.bytes or sizes.get(send.tensor)
                )
    for queue in sends.values():
        yield from (replace(send, bytes=sizes.get(send.tensor)) for send in queue)


def _deal_out(samples: list[Sample], ops: list[Op], transfers: list[Transfer], sizes: dict[str, int]) -> None:
    """Give each sample what falls within it."""
    ring_transfers, meetings = collectives(ops, sizes)
    ends = [sample.end for sample in samples]

    def overlapping(start: int, end: int) -> Iterator[Sample]:
        index = bisect.bisect_left(ends, start)
        while index < len(samples) and samples[index].start <= end:
            yield samples[index]
            index += 1

    for op in working_ops(ops):
        for sample in overlapping(op.start, op.end):
            sample.ops.append(_clipped(op, sample))
    for transfer in (*transfers, *ring_transfers):
        # To one sample only, or its bytes would count twice.
        if transfer.source != transfer.destination and (
            at := next(overlapping(transfer.start, transfer.end), None)
        ):
            at.transfers.append(_clipped(transfer, at))
    for meeting in meetings:
        for sample in overlapping(meeting.arrivals[meeting.last], meeting.arrivals[meeting.last]):
            sample.meetings.append(meeting)


def _clipped(timed: _Timed, sample: Sample) -> _Timed:
    if sample.start <= timed.start and timed.end <= sample.end:
        return timed
    return replace(timed, start=max(timed.start, sample.start), end=min(timed.end, sample.end))
