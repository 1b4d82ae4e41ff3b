"""`trace.json`, in the Trace Event format that Perfetto loads."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from launcher.events import Op
from launcher.text import short_name
from launcher.timing.breakdown import Breakdown, grouped
from launcher.timing.model import Report
from launcher.timing.stretches import lanes

_TRACKS = {"step": 1_000_000, "op": 2_000_000, "transfer": 3_000_000}  # Perfetto sorts by thread id.
Event = dict[str, Any]


def render(report: Report, steps: Sequence[Breakdown], began_us: int) -> bytes:
    pids = {task.name: number for number, task in enumerate(report.tasks, 1)}
    events: list[Event] = []
    slices: list[tuple[str, Op, Event]] = []
    for kind, op, details in _slices(steps):
        pids.setdefault(op.task, len(pids) + 1)
        # A slice of no length could hold no flow.
        slices.append((kind, Op(op.task, op.name, op.type, op.start, max(op.end, op.start + 1)), details))
    threads: dict[tuple[str, str, int], int] = {}
    for (task, kind), group in grouped(slices, lambda each: (each[1].task, each[0])).items():
        # Slices on one track must nest, so those that overlap get tracks of their own.
        for (_, op, details), lane in zip(group, lanes([op for _, op, _ in group]), strict=True):
            tid = threads.setdefault((task, kind, lane), _TRACKS[kind] + len(threads))
            place = {"pid": pids[task], "tid": tid, "ts": op.start - began_us, "cat": kind}
            flow = details.pop("flow", None)
            events.append({"ph": "X", "name": op.name, "dur": op.end - op.start, "args": details, **place})
            if flow:
                events.append({"name": "transfer", **flow, **place})
    for task, pid in pids.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": task}})
    for (task, kind, _), tid in threads.items():
        # Perfetto shows a process's name from its last slash on, so the tracks have to name the job.
        name = f"{short_name(task)} {kind}s"
        events.append(
            {"ph": "M", "name": "thread_name", "pid": pids[task], "tid": tid, "args": {"name": name}}
        )
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"})


def _slices(steps: Sequence[Breakdown]) -> Iterator[tuple[str, Op, Event]]:
    flows = 0
    for sample in (sample for step in steps for sample in step.samples):
        yield "step", Op(sample.owner, sample.step, "", sample.start, sample.end), {"call": sample.call}
        for op in sample.ops:
            yield "op", op, {"type": op.type}
        for each in sample.transfers:
            flows += 1
            details = {"bytes": each.bytes, "from": each.source, "to": each.destination}
            sending = Op(each.source, f"send {each.tensor}", "", each.start - 1, each.start)
            receiving = Op(each.destination, f"receive {each.tensor}", "", each.start, each.end)
            yield "transfer", sending, {**details, "flow": {"ph": "s", "id": flows}}
            yield "transfer", receiving, {**details, "flow": {"ph": "f", "bp": "e", "id": flows}}
