"""Collecting step times and metrics in a script, and sending them in batches."""

import math
import threading
import time
import weakref
from collections import deque
from typing import Any

from launcher.events import Calls, StepKind, Steps
from launcher.task.channel import Channel
from launcher.task.tracing import graphs
from launcher.task.tracing.windows import Windows
from launcher.text import encodable

MAX_NAMES = 200
OTHERS = "(all further names)"
_POINTS_PER_BATCH = 100
_LONGEST_INTERVAL_S = 2
_NO_CALL = -1


class Step:
    """The calls that share a name."""

    __slots__ = ("calls", "graphs", "kind", "name")

    def __init__(self, name: str, kind: StepKind) -> None:
        self.name, self.kind, self.calls = name, kind, 0
        # How many graphs each of its functions had after its last call.
        self.graphs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Recorder:
    def __init__(self, channel: Channel, windows: Windows) -> None:
        self.windows = windows
        self._channel = channel
        self._steps: dict[tuple[StepKind, object], Step] = {}
        self._calls: deque[tuple[Step, int, float, bool]] = deque()
        self._metrics: dict[str, deque[tuple[float, float]]] = {}
        self._flushing = threading.Lock()
        self._began = self._flushed = time.monotonic()
        channel.on_tick.append(self._tick)

    def known(self, kind: StepKind, key: object) -> Step | None:
        return self._steps.get((kind, key))

    def step(self, kind: StepKind, name: str, key: object = None) -> Step:
        """The step with this key, by default its name. Names are limited: some programs make one a call."""
        key = name if key is None else key
        if step := self.known(kind, key):
            return step
        if len(self._steps) >= MAX_NAMES:
            key = name = OTHERS
        name = encodable(name[:200])
        taken = {step.name for step in list(self._steps.values())}
        if kind != "span" and name in taken:
            name = f"{name} #{len(taken)}"
        return self._steps.setdefault((kind, key), Step(name, kind))

    def add(self, step: Step, nanoseconds: int, items: float = 0, grew: bool = False) -> None:
        if self._channel.connected:
            self._calls.append((step, nanoseconds, items, grew))

    def add_items(self, step: Step, items: float) -> None:
        """For calls that have been added already."""
        self.add(step, _NO_CALL, items)

    def record(self, name: str, value: float) -> None:
        if self._channel.connected and (name in self._metrics or len(self._metrics) < MAX_NAMES):
            self._metrics.setdefault(name, deque()).append((time.time(), value))

    def finish(self) -> None:
        if self._channel.connected:
            self._flush()
            self._channel.safely(self.windows.finish)

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._flushed >= min(_LONGEST_INTERVAL_S, (now - self._began) / 200):
            self._flushed = now
            self._flush()

    def _flush(self) -> None:
        with self._flushing:
            batch = Steps([], {})
            rows: dict[Step, Calls] = {}
            for _ in range(len(self._calls)):
                step, nanoseconds, items, grew = self._calls.popleft()
                row = rows.get(step) or rows.setdefault(step, Calls(step.name, step.kind, []))
                if nanoseconds != _NO_CALL:
                    row.micros.append((nanoseconds + 500) // 1000)
                row.items += items
                row.grew += grew
            batch.calls += rows.values()
            for name, queued in list(self._metrics.items()):
                if points := [queued.popleft() for _ in range(len(queued))]:
                    # Thinned from the end, so that the last value always stays.
                    kept = points[:: -math.ceil(len(points) / _POINTS_PER_BATCH)][::-1]
                    batch.metrics[name] = [(round(batch.time - when, 4), value) for when, value in kept]
            if batch.calls or batch.metrics:
                self._channel.send(batch)


class Timed:
    """Times one call of a step, inside a profiler window if one is due."""

    __slots__ = ("_began", "_call", "_recorder", "_step", "_window", "function", "items")

    def __init__(self, recorder: Recorder, step: Step, items: float = 0, function: Any = None) -> None:
        self._recorder, self._step, self.items, self.function = recorder, step, items, function

    def __enter__(self) -> None:
        self._call = self._step.calls = self._step.calls + 1
        self._window = self._recorder.windows.step_began(self._call)
        self._began = time.perf_counter_ns()

    def __exit__(self, *error: object) -> None:
        nanoseconds = time.perf_counter_ns() - self._began
        grew = False
        if count := graphs.count(self.function):
            grew = self._call > 1 and count != self._step.graphs.get(self.function)
            self._step.graphs[self.function] = count
        self._recorder.add(self._step, nanoseconds, self.items, grew)
        if self._window:
            windows = self._recorder.windows
            windows.step_ended(self._window, self._step.name, self._call, nanoseconds, self.function)

    def abandon(self) -> None:
        """It was no step after all: the data had run out."""
        self._step.calls -= 1
        if self._window:
            self._recorder.windows.step_abandoned(self._window, self._call)


active: Recorder | None = None
