"""The lead's choice of when every process profiles: around its first steps, then ever more rarely."""

import threading
import time
from typing import Any

from launcher.events import Interval, Profile, TraceMode
from launcher.protocol import Window, WindowReady
from launcher.task.channel import Channel
from launcher.task.tracing import graphs
from launcher.task.tracing.profiler import LONGEST_WINDOW_S, Profiler
from launcher.task.tracing.sampling import OP_BUDGET, Schedule

_STEPS_PER_WINDOW = 8
_ENOUGH_S = 1
_WITHOUT_STEPS_S = 3
_PEERS_TIMEOUT_S = 0.5
_MOST_FORCED_WINDOWS = 12
# An op is recorded when its thread returns, which can be after the call that waited for it has.
_LAST_OPS_S = 0.02


class Windows:
    def __init__(self, channel: Channel, profiler: Profiler, mode: TraceMode) -> None:
        self._channel, self._profiler, self._mode = channel, profiler, mode
        self._schedule = Schedule(mode)
        self._ops_left = OP_BUDGET[mode]
        self._allowed = False
        self._lock = threading.RLock()
        self._peers_ready = threading.Event()
        self._count = 0
        self._open = 0  # the open window's number
        channel.handlers[WindowReady] = lambda ready: self._peers_ready.set() if ready.open else None
        channel.on_tick.append(self._close_if_overdue)

    def allow(self) -> None:
        self._allowed = True

    def session_used(self) -> None:
        """Sessions trace themselves, in more detail."""
        if self._allowed:
            self._allowed = False
            self._channel.safely(self._close)

    def joined(self) -> None:
        """A program of plain eager ops has no steps, so it gets a window when it joins its cluster."""
        if self._may_open():
            self._channel.safely(self._begin)

    def step_began(self, call: int) -> int:
        """The window that this call is in, or 0."""
        if not self._open:
            is_new = call <= 2 and self._count < _MOST_FORCED_WINDOWS
            if not ((is_new or self._schedule.is_due()) and self._may_open()):
                return 0
            self._channel.safely(self._begin)
        with self._lock:
            if self._open:
                self._has_steps = True
                self._repeats_under_way += call > 1
            return self._open

    def step_ended(self, window: int, name: str, call: int, nanoseconds: int, function: Any) -> None:
        with self._lock:
            if window != self._open or not self._channel.connected:
                return
            end = time.time_ns() // 1000
            self._intervals.append(Interval(name, call, end - nanoseconds // 1000, end))
            if function is not None:
                self._functions[name] = function
            if call > 1:
                self._repeats_under_way -= 1
                self._repeats += 1
                self._repeats_s += nanoseconds / 1e9
                enough = self._repeats_s > _ENOUGH_S or (
                    self._mode != "all" and self._repeats >= _STEPS_PER_WINDOW
                )
                # An enclosing step gets to finish, but steps in threads may overlap for ever.
                overlapping = self._mode != "all" and self._repeats >= 20 * _STEPS_PER_WINDOW
                if (enough and not self._repeats_under_way) or overlapping:
                    self._channel.safely(self._close)

    def step_abandoned(self, window: int, call: int) -> None:
        with self._lock:
            if window == self._open:
                self._repeats_under_way -= call > 1

    def finish(self) -> None:
        self._close()
        self._profiler.close()

    def _may_open(self) -> bool:
        return self._allowed and self._ops_left > 0 and self._profiler.is_usable and self._channel.connected

    def _begin(self) -> None:
        with self._lock:
            if self._open:
                return
            self._opened = time.monotonic()
            self._intervals: list[Interval] = []
            self._functions: dict[str, Any] = {}
            self._repeats = self._repeats_under_way = 0
            self._repeats_s = 0.0
            self._has_steps = False
            self._count += 1
            self._peers_ready.clear()
            self._channel.send(Window(self._count, open=True))
            self._peers_ready.wait(_PEERS_TIMEOUT_S)
            self._open = self._count
            self._profiler.open(self._count)
            self._opening_s = time.monotonic() - self._opened

    def _close(self) -> None:
        with self._lock:
            if not self._open:
                return
            closing = time.monotonic()
            self._open = 0
            time.sleep(_LAST_OPS_S)
            self._channel.send(Window(self._count, open=False))
            self._ops_left -= self._profiler.close(self._annotate) + len(self._intervals)
            # The others do as much work as we do, and profiling slows the steps by about a tenth.
            own_cost_s = self._opening_s + time.monotonic() - closing
            self._schedule.traced(2 * own_cost_s + 0.1 * self._repeats_s)

    def _annotate(self, profile: Profile) -> None:
        profile.intervals = self._intervals
        for function in self._functions.values():
            graphs.describe(function, profile.inputs, profile.sizes)
        self._ops_left -= len(profile.inputs)

    def _close_if_overdue(self) -> None:
        if self._open and self._lock.acquire(blocking=False):
            try:
                if time.monotonic() - self._opened > (
                    LONGEST_WINDOW_S if self._has_steps else _WITHOUT_STEPS_S
                ):
                    self._close()
            finally:
                self._lock.release()
