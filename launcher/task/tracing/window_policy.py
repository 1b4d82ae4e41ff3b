"""When the lead has every process profile: around its first steps, and then ever more rarely.

The policy is pure. It is told what has happened and what time it is, and answers with orders. `windows.py`
carries them out.

    WAITING ─allow─► CLOSED ─Open─► OPENING ─opened─► OPEN ─Close─► CLOSING ─closed─► CLOSED
                        └────────────── stop, or no ops are left to trace ──────────► STOPPED
"""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from launcher.records.events import Interval, TraceMode
from launcher.task.tracing.cost import MOST_OPS, Cost
from launcher.task.tracing.sampling import LONGEST_WINDOW_S, OP_BUDGET, OPS_FOR_A_CALL, Allowance, Schedule
from launcher.task.tracing.steps import Step

_CALLS_PER_WINDOW = 8
_ENOUGH_S = 1
_WITHOUT_STEPS_S, _FIRST_OPS_S = 3, 2
_TRIES_FOR_A_STEP, _CALLS_FOR_A_STEP = 4, 4
_SLOWDOWN = 0.1  # of a step that is profiled
_MOST_FOR_FIRST_CALLS_S = 0.1


class State(enum.Enum):
    WAITING = "the hooks are not installed yet"
    CLOSED = "no window is open"
    OPENING = "the profilers are starting"
    OPEN = "the profilers are recording"
    CLOSING = "the profiles are being read"
    STOPPED = "no window will open again"


class Call(Protocol):
    step: Step
    call: int  # from 1
    is_warming: bool
    graph: int  # 0 until the window knows it


@dataclass(frozen=True)
class Open:
    number: int


@dataclass(frozen=True)
class Close:
    is_wanted: bool = True  # If not, the lead's profile is thrown away unread.


@dataclass(frozen=True)
class StopProfiler:
    """This process leaves a window that the lead has opened."""


@dataclass(frozen=True)
class GiveUp:
    """Tell the user that this step will not be traced."""

    step: Step


Order = Open | Close | StopProfiler | GiveUp


@dataclass
class Window:
    number: int
    opened: float
    opening_s: float = 0
    closing: float = 0
    under_way: dict[Call, int] = field(default_factory=dict)  # with the microsecond at which each began
    intervals: list[Interval] = field(default_factory=list)
    warm_calls: list[Step] = field(default_factory=list)  # the step of each one that has ended
    warm_s: float = 0
    ops: float = 0  # an estimate
    has_steps: bool = False


class WindowPolicy:
    """Decides when windows open and close. `is_full` says that the profiler has used up its memory."""

    def __init__(self, mode: TraceMode, is_lead: bool, now: float) -> None:
        self.state = State.WAITING if is_lead and OP_BUDGET[mode] else State.STOPPED
        self.window = Window(0, now)  # the latest
        self.traced: Counter[Step] = Counter()  # warm calls in the profiles that were read
        self._traces_all = mode == "all"
        self._schedule, self._allowance = Schedule(mode), Allowance(now)
        self._ops_left = OP_BUDGET[mode]
        self._least_calls = 1
        self._tries: Counter[Step] = Counter()  # windows that were opened for a warm call

    def allow(self, has_peers: bool) -> None:
        """Allows windows. Peers are in mid-step when one opens, so only its second call is whole."""
        self._least_calls = 1 + has_peers
        if self.state is State.WAITING:
            self.state = State.CLOSED

    def stop(self, now: float) -> list[Order]:
        self._ops_left = 0
        if self.state in (State.WAITING, State.CLOSED):
            self.state = State.STOPPED
        return self.close(now)

    def close(self, now: float, is_wanted: bool = True) -> list[Order]:
        if self.state is not State.OPEN:
            return []
        self.state, self.window.closing = State.CLOSING, now
        return [Close(is_wanted)]

    def open(self, now: float) -> list[Order]:
        if self.state is not State.CLOSED:
            return []
        self.state, self.window = State.OPENING, Window(self.window.number + 1, now)
        return [Open(self.window.number)]

    def opened(self, now: float) -> None:
        self.state, self.window.opening_s = State.OPEN, now - self.window.opened

    def closed(self, now: float, ops: int, was_read: bool) -> None:
        """Notes that the window has closed. `ops` is how many were sent to the launcher."""
        window = self.window
        self.traced.update(window.warm_calls if was_read else ())
        self._ops_left -= ops + OPS_FOR_A_CALL * len(window.intervals)
        cost_s = window.opening_s + now - window.closing + _SLOWDOWN * window.warm_s
        self._schedule.traced(now, 2 * cost_s)  # The others do as much work as we do.
        has_repeats = window.warm_calls or any(each.call > 1 for each in window.under_way)
        self._allowance.spend(cost_s if has_repeats else min(cost_s, _MOST_FOR_FIRST_CALLS_S))
        self.state = State.CLOSED if self._ops_left > 0 else State.STOPPED

    def end_warm_up(self, call: Call, now: float, is_full: bool) -> list[Order]:
        """Closes a window of warm-up calls before a warm one, since their memory would count as its own."""
        window = self.window
        has_only_warmed_up = not window.warm_calls and all(each.is_warming for each in window.under_way)
        if call.call > 1 and self._tries[call.step] < _TRIES_FOR_A_STEP and has_only_warmed_up:
            return self.close(now, is_wanted=not is_full and window.ops < MOST_OPS / 4)
        return []

    def is_due(self, call: Call, now: float) -> bool:
        """Whether to open a window. It changes nothing, so that an untraced call needs no lock."""
        if self.state is not State.CLOSED or call.step.is_too_costly:
            return False
        is_new = self._tries[call.step] < _TRIES_FOR_A_STEP and self._wants_more(call.step)
        return (is_new and self._allowance.covers(now, call.call == 1)) or self._schedule.is_due(now)

    def open_if_due(self, call: Call, now: float) -> list[Order]:
        if not self.is_due(call, now):
            return []
        self._tries[call.step] += call.call > 1
        return self.open(now)

    def call_began(self, call: Call, start_us: int) -> int:
        """Notes a call's start, and returns the number of the window that it is in, or 0."""
        if self.state is not State.OPEN:
            return 0
        self.window.has_steps, self.window.under_way[call] = True, start_us
        return self.window.number

    def before_graph(self, call: Call, cost: Cost, weighing_s: float, now: float) -> list[Order]:
        """Closes the window if the graph has too many ops. This is the last moment at which it can."""
        self._allowance.spend(weighing_s)
        last_ns = 0 if call.is_warming else call.step.last_ns
        ops = 0 if self._traces_all else cost.likely_ops(last_ns)
        if ops > MOST_OPS:
            orders = [*self.close(now, is_wanted=bool(self.window.warm_calls)), StopProfiler()]
            if cost.is_open_ended and cost.ops <= MOST_OPS and not last_ns:
                return orders  # An untraced call will show how long its loop is.
            call.step.is_too_costly = True
            return [GiveUp(call.step), *orders]
        if self.window.ops + ops > 2 * MOST_OPS:
            return self.close(now)
        self.window.ops += ops
        return []

    def call_ended(self, call: Call, interval: Interval, now: float, is_full: bool) -> list[Order]:
        window = self.window
        if self.state is not State.OPEN or window.under_way.pop(call, None) is None:
            return []
        window.intervals.append(interval)
        if not call.is_warming:
            window.warm_calls.append(call.step)
            window.warm_s += (interval.end - interval.start) / 1e6
        return self.close(now) if call.call > 1 and self._has_enough(is_full) else []

    def call_abandoned(self, call: Call) -> None:
        self.window.under_way.pop(call, None)

    def tick(self, now: float, is_full: bool) -> list[Order]:
        window = self.window
        # A first call, or one of a known graph, is left to end: the memory may be its own.
        is_full = is_full and not any(each.graph or each.is_warming for each in window.under_way)
        is_full = is_full and not 0 < len(window.warm_calls) < self._least_calls
        # So may that of a program's first eager ops, which set up TensorFlow.
        is_full = is_full and (window.has_steps or now - window.opened > _FIRST_OPS_S)
        longest_s = LONGEST_WINDOW_S if window.has_steps else _WITHOUT_STEPS_S
        return self.close(now) if is_full or now - window.opened > longest_s else []

    def _has_enough(self, is_full: bool) -> bool:
        window, calls = self.window, len(self.window.warm_calls)
        is_long = window.warm_s > _ENOUGH_S
        # An enclosing step gets to finish, but steps in threads may overlap for ever.
        is_between_steps = all(each.call == 1 for each in window.under_way)
        if self._traces_all:
            return is_long and is_between_steps
        is_full = is_full or window.ops > MOST_OPS / 2 or calls >= _CALLS_PER_WINDOW
        is_enough = is_long or (is_full and calls >= self._least_calls)
        return (is_enough and is_between_steps) or calls >= _CALLS_PER_WINDOW * (2 if is_long else 20)

    def _wants_more(self, step: Step) -> bool:
        """Whether to trace more calls of a step. Only the step that takes most time needs several."""
        if not 0 < self.traced[step] < _CALLS_FOR_A_STEP:
            return not self.traced[step]
        return step is max(list(self.traced), key=lambda each: each.calls * each.last_ns)
