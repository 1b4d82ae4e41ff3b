"""`trace.json`, in the Trace Event format that Perfetto loads."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from launcher.records.events import Op
from launcher.text import short_name
from launcher.timing.breakdown import Breakdown
from launcher.timing.model import Report
from launcher.timing.stretches import Lanes

# Perfetto sorts by thread id.
_TRACKS = {"step": 1_000_000, "op": 2_000_000, "transfer": 3_000_000, "wait": 4_000_000}
Event = dict[str, Any]


def render(report: Report, steps: Sequence[Breakdown], began_us: int) -> Iterator[bytes]:
    """Yields the file in pieces, since the whole can be hundreds of megabytes."""
    events, separator = _events(report, steps, began_us), b""
    yield b'{"traceEvents":['
    while batch := list(itertools.islice(events, 10_000)):
        yield separator + msgspec.json.encode(batch)[1:-1]
        separator = b","
    yield b'],"displayTimeUnit":"ms"}'


def _events(report: Report, steps: Sequence[Breakdown], began_us: int) -> Iterator[Event]:
    pids = {task.name: number for number, task in enumerate(report.tasks, 1)}
    threads: dict[tuple[str, str, int], int] = {}
    tracks: dict[tuple[str, str], Lanes] = defaultdict(Lanes)
    for kind, op, details in _slices(steps):
        end = max(op.end, op.start + 1)  # A slice of no length could hold no flow.
        # Slices on one track must nest, so those that overlap get tracks of their own.
        lane = tracks[op.task, kind].take(op.start, end)
        tid = threads.setdefault((op.task, kind, lane), _TRACKS[kind] + len(threads))
        place = {
            "pid": pids.setdefault(op.task, len(pids) + 1),
            "tid": tid,
            "ts": op.start - began_us,
            "cat": kind,
        }
        flow = details.pop("flow", None)
        yield {"ph": "X", "name": op.name, "dur": end - op.start, "args": details, **place}
        if flow:
            yield {"name": "transfer", **flow, **place}
    for task, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": task}}
    for (task, kind, _), tid in threads.items():
        # Perfetto shows a process's name from its last slash on, so the tracks have to name the job.
        name = f"{short_name(task)} {kind}s"
        yield {"ph": "M", "name": "thread_name", "pid": pids[task], "tid": tid, "args": {"name": name}}


def _slices(steps: Sequence[Breakdown]) -> Iterator[tuple[str, Op, Event]]:
    flows = 0
    for sample in sorted((sample for step in steps for sample in step.samples), key=lambda each: each.start):
        yield "step", Op(sample.owner, sample.step, "", sample.start, sample.end), {"call": sample.call}
        for op in sorted(sample.ops, key=lambda op: op.start):
            yield "op", op, {"type": op.type}
        for op in sorted(sample.waits, key=lambda op: op.start):
            yield "wait", op, {"type": op.type}
        for each in sorted(sample.transfers, key=lambda each: each.start):
            flows += 1
            details = {"bytes": each.bytes, "from": each.source, "to": each.destination}
            sending = Op(each.source, f"send {each.tensor}", "", each.start - 1, each.start)
            receiving = Op(each.destination, f"receive {each.tensor}", "", each.start, each.end)
            yield "transfer", sending, {**details, "flow": {"ph": "s", "id": flows}}
            yield "transfer", receiving, {**details, "flow": {"ph": "f", "bp": "e", "id": flows}}
