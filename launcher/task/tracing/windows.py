"""Carrying out the window policy's orders, with the lock, the profiler and the other processes."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from launcher.internals.graphs import has_jit_compile
from launcher.records.events import Interval, Profile, TraceMode
from launcher.records.protocol import Window, WindowReady
from launcher.task.channel import Channel
from launcher.task.tracing import cost, graphs, pace
from launcher.task.tracing.profiler import Profiler
from launcher.task.tracing.sampling import TOO_COSTLY
from launcher.task.tracing.steps import Timed
from launcher.task.tracing.window_policy import Close, GiveUp, Open, Order, State, StopProfiler, WindowPolicy

_PEERS_TIMEOUT_S = 0.5
_DROPPED = "Traces grew too large to read cheaply, and were dropped. `--trace all` keeps them."
# An op is recorded when its thread returns, which can be after the call that waited for it has.
_LAST_OPS_S = 0.02


class _Undescribed(NamedTuple):
    number: int
    concrete: Any
    handles: graphs.Handles  # Read at once, since the script may free the variables before the window closes.
    call_site: str


class Windows:
    def __init__(self, channel: Channel, profiler: Profiler, mode: TraceMode, is_lead: bool) -> None:
        self._channel, self._profiler = channel, profiler
        self._policy = WindowPolicy(mode, is_lead, time.monotonic())
        self._lock = threading.RLock()  # for the policy, and held while its orders are carried out
        self._asked, self._peers_ready = (0, False), threading.Event()
        self._costs: weakref.WeakKeyDictionary[Any, cost.Cost] = weakref.WeakKeyDictionary()
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._undescribed: list[_Undescribed] = []
        channel.handlers[WindowReady] = self._hear
        channel.on_tick.append(self._tick)

    def allow(self, has_peers: bool) -> None:
        self._policy.allow(has_peers)

    def session_used(self) -> None:
        """Stops opening windows, since Sessions trace themselves, in more detail."""
        if self._policy.state is not State.STOPPED and self._channel.connected:
            self.stop()

    def joined(self) -> None:
        """Opens a window on joining the cluster, since a program of plain eager ops has no steps."""
        if self._can_profile():
            with self._locked():
                self._carry_out(self._policy.open(time.monotonic()))

    def step_began(self, timed: Timed) -> int:
        """The window that this call is in, or 0."""
        policy = self._policy
        is_busy = policy.state in (State.OPENING, State.OPEN)
        if not ((is_busy or policy.is_due(timed, time.monotonic())) and self._can_profile()):
            return 0
        with self._locked():
            self._carry_out(policy.end_warm_up(timed, time.monotonic(), self._profiler.is_full))
            self._carry_out(policy.open_if_due(timed, time.monotonic()))
            return policy.call_began(timed, time.time_ns() // 1000)

    def before_graph(self, timed: Timed, concrete: Any) -> None:
        if pace.disturbance.is_profiling and self._channel.connected:
            self._channel.safely(self._weigh, timed, concrete)

    def step_ended(self, timed: Timed) -> None:
        if self._channel.connected:
            with self._locked():
                interval, is_full = timed.interval(), self._profiler.is_full
                self._carry_out(self._policy.call_ended(timed, interval, time.monotonic(), is_full))

    def step_abandoned(self, timed: Timed) -> None:
        with self._locked():
            self._policy.call_abandoned(timed)

    def stop(self) -> None:
        with self._locked():
            self._carry_out(self._policy.stop(time.monotonic()))

    def finish(self) -> None:
        with self._lock:  # Another thread may be closing it.
            self._carry_out([*self._policy.close(time.monotonic()), StopProfiler()])
        if self._policy.window.number and self._profiler.has_dropped and not self._policy.traced:
            self._channel.note(_DROPPED)

    def _tick(self) -> None:
        if self._policy.state is State.OPEN and self._lock.acquire(blocking=False):
            try:
                self._carry_out(self._policy.tick(time.monotonic(), self._profiler.is_full))
            finally:
                self._lock.release()

    def _weigh(self, timed: Timed, concrete: Any) -> None:
        began, weighing_s = time.monotonic(), 0.0
        if concrete not in self._costs:
            with pace.tracing():
                is_compiled = has_jit_compile(concrete)
                self._costs[concrete] = cost.Cost(0, True)  # If the graph cannot be read.
                self._costs[concrete] = cost.of_function(concrete.graph, is_compiled)
            weighing_s = time.monotonic() - began
        with self._locked():
            policy = self._policy
            self._carry_out(policy.before_graph(timed, self._costs[concrete], weighing_s, time.monotonic()))
            if policy.state is State.OPEN:
                if concrete not in self._numbers:
                    number = self._numbers[concrete] = graphs.next_number()
                    with pace.tracing():
                        handles = graphs.handles_of(concrete)
                    self._undescribed.append(_Undescribed(number, concrete, handles, timed.step.source))
                timed.graph = self._numbers[concrete]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Takes the lock. A wait for the thread that reads a trace counts as time spent on tracing."""
        if not self._lock.acquire(blocking=False):
            with pace.tracing():
                self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _can_profile(self) -> bool:
        return self._profiler.is_usable and self._channel.connected

    def _carry_out(self, orders: list[Order]) -> None:
        for order in orders:
            match order:
                case Open(number):
                    self._channel.safely(self._open, number)
                case Close(is_wanted):
                    self._channel.safely(self._close, is_wanted)
                case StopProfiler():
                    self._channel.safely(self._profiler.close)
                case GiveUp(step):
                    self._channel.note(TOO_COSTLY.format(step.name))

    def _open(self, number: int) -> None:
        try:
            with pace.tracing():
                self._tell_peers(is_open=True)
                self._peers_ready.wait(_PEERS_TIMEOUT_S)
                self._profiler.open(number)
        finally:
            self._policy.opened(time.monotonic())

    def _close(self, is_wanted: bool) -> None:
        described: list[int] = []  # Once the profile has been read: the ops of the graphs that go with it.
        ops = 0
        try:
            with pace.tracing():
                time.sleep(_LAST_OPS_S)
                self._tell_peers(is_open=False)
                ops = self._profiler.close(lambda read: described.append(self._annotate(read)), is_wanted)
                if threading.get_ident() != self._channel.listener:
                    self._peers_ready.wait(_PEERS_TIMEOUT_S)  # Or their reading would slow our next calls.
        finally:
            self._policy.closed(time.monotonic(), ops + sum(described), was_read=bool(described))
            for each in self._undescribed:  # A later window meets them anew.
                self._numbers.pop(each.concrete, None)
            self._undescribed.clear()

    def _tell_peers(self, is_open: bool) -> None:
        self._peers_ready.clear()
        self._asked = self._policy.window.number, is_open
        self._channel.send(Window(*self._asked))

    def _hear(self, ready: WindowReady) -> None:
        if (ready.number, ready.open) == self._asked:
            self._peers_ready.set()

    def _annotate(self, profile: Profile) -> int:
        """Adds the window's calls and sends their new graphs. Returns how many ops those have."""
        window = self._policy.window
        profile.intervals = window.intervals
        profile.unfinished = [
            Interval(each.step.name, each.call, start, profile.end, each.graph, each.is_warming)
            for each, start in window.under_way.items()
        ]
        used = {interval.graph for interval in profile.intervals or profile.unfinished}
        new = [each for each in self._undescribed if each.number in used]
        self._undescribed = [each for each in self._undescribed if each.number not in used]
        return sum(self._channel.safely(self._describe, each) or 0 for each in new)

    def _describe(self, new: _Undescribed) -> int:
        graph = graphs.of_function(new.number, new.concrete, new.handles, self._channel.task, new.call_site)
        self._channel.send(graph)
        return len(graph.inputs)
