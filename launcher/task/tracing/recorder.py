"""Collecting step times and metrics in a script, and sending them in batches."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from launcher.records.events import Calls, CallState, Gap, LeadTime, Steps
from launcher.task import threads
from launcher.task.channel import Channel
from launcher.task.tracing import lines, pace
from launcher.task.tracing.names import MOST_NAMES, Names
from launcher.task.tracing.steps import Step, Timed
from launcher.task.tracing.windows import Windows
from launcher.text import encodable
from launcher.timing.series import Point, downsample

_STRETCHES_PER_BATCH = 40
_LONGEST_INTERVAL_S = 2


class Recorder:
    def __init__(self, channel: Channel, windows: Windows) -> None:
        self.windows, self.names, self.note = windows, Names(channel.note), channel.note
        self._channel = channel
        self.on_call: Callable[[Timed], None] | None = None
        self._calls: deque[tuple[Timed, Timed | None]] = deque()
        self._late_items: deque[tuple[Step, float]] = deque()
        self._metrics: dict[str, deque[Point]] = {}
        self._points: Counter[str] = Counter()
        self._owners: dict[str, str] = {}
        self._gap_lines: Counter[tuple[Step, str]] = Counter()
        self._latest_call = self._tracing_ns = 0
        self._flushing = threading.RLock()
        self._began = self._flushed = time.monotonic()
        self._has_sent = self._has_finished = False
        channel.on_tick.append(self._tick)

    def call_began(self, call: Timed) -> int:
        return 0 if call.step.kind == "session" else self.windows.step_began(call)

    def before_graph(self, call: Timed, concrete: Any) -> None:
        self.windows.before_graph(call, concrete)

    def call_ended(self, call: Timed, before: Timed | None) -> None:
        if self._channel.connected:
            # A thread's loop begins with the first call that it repeats. Gaps before that are set-up.
            self._calls.append((call, before if call.pace.is_looping else None))
            call.pace.is_looping |= call.call > 1 and (call.grew or not call.is_warming)
            if call.pace.kind != "helper":
                self._latest_call = max(self._latest_call, call.call)
        if call.window:
            self.windows.step_ended(call)
        if self.on_call:
            self.on_call(call)

    def call_abandoned(self, call: Timed) -> None:
        if call.window:
            self.windows.step_abandoned(call)

    def add_items(self, step: Step, items: float) -> None:
        """Adds items to calls that have already been recorded."""
        self._late_items.append((step, items))

    def record(self, name: str, value: float, step: int | None = None, owner: str = "") -> None:
        """Records a metric at a call of `owner`, or of the most called step, or else at its own count."""
        if not self._channel.connected:
            return
        if name not in self._metrics and len(self._metrics) >= MOST_NAMES:
            self.note(f"There were over {MOST_NAMES} metric names, and later ones were dropped.")
            return
        self._points[name] += 1
        self._owners[name] = owner
        step = step or self._latest_call or self._points[name]
        self._metrics.setdefault(name, deque()).append(Point(time.time(), step, value))

    def finish(self) -> None:
        if self._channel.connected:
            self._channel.safely(self.windows.finish)
            self._has_finished = True
            self._channel.safely(self._flush, True)

    def _tick(self) -> None:
        if (
            pace.main.is_looping
            and (ended := pace.main.ended)
            and (places := threads.places(pace.main.ident))
        ):
            self._gap_lines[ended.step, lines.innermost(places)] += 1
        now = time.monotonic()
        if now - self._flushed >= min(_LONGEST_INTERVAL_S, (now - self._began) / 200):
            self._flushed = now
            self._flush()

    def _flush(self, is_last: bool = False) -> None:
        with self._flushing:
            batch = Steps(self._take_calls(), has_more=not self._has_finished)
            for name, queued in list(self._metrics.items()):
                if points := [queued.popleft() for _ in range(len(queued))]:
                    kept, label = downsample(points, _STRETCHES_PER_BATCH), encodable(name[:200])
                    batch.metrics[label] = [(round(batch.time - each.when, 4), each.value) for each in kept]
                    batch.metric_steps[label] = [each.step for each in kept]
                    batch.metric_owners |= {label: self._owners[name]} if self._owners[name] else {}
            if batch.calls or batch.metrics or (is_last and self._has_sent):
                self._has_sent = True
                before_ns, self._tracing_ns = self._tracing_ns, pace.main.tracing
                batch.tracing_us = (self._tracing_ns - before_ns) // 1000
                self._channel.send(batch)

    def _take_calls(self) -> list[Calls]:
        rows: dict[Step, Calls] = {}

        def row_of(step: Step) -> Calls:
            if step not in rows:
                rows[step] = Calls(step.name, step.kind, [], thread=step.thread, source=step.source)
            return rows[step]

        for _ in range(len(self._calls)):
            call, before = self._calls.popleft()
            row = row_of(call.step)
            row.micros.append((call.ended - call.began + 500) // 1000)
            row.states.append(call.state)
            row.inputs.append(call.input // 1000)
            row.items += call.items
            row.grew += call.grew
            if call.lead_time and call.state is CallState.PLAIN:
                row.lead_time = (row.lead_time or LeadTime()) + call.lead_time
            if before and call.began >= before.ended:
                waited = call.input_before - before.input_before - before.input
                python = max(0, call.began - before.ended - waited)
                row_of(before.step).gaps.append(Gap(python // 1000, max(0, waited) // 1000, call.is_warming))
        for _ in range(len(self._late_items)):
            step, items = self._late_items.popleft()
            row_of(step).items += items
        for step, line in [key for key in list(self._gap_lines) if key[0] in rows]:
            if count := self._gap_lines.pop((step, line)):
                rows[step].gap_lines[line] = count
        for row in rows.values():
            row.states = [] if set(row.states) <= {CallState.PLAIN} else row.states
            row.inputs = row.inputs if any(row.inputs) else []
        return list(rows.values())


active: Recorder | None = None
