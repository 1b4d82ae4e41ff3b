"""Timing one call of a step, and the gap before it."""

import time
import weakref
from typing import Any, Protocol

from launcher.records.events import CallState, Interval, LeadTime, StepKind, ThreadKind
from launcher.task.tracing import lines
from launcher.task.tracing.pace import disturbance, local


class Step:
    """The calls that belong together, such as those of one function."""

    def __init__(self, name: str, kind: StepKind) -> None:
        self.name, self.kind, self.calls = name, kind, 0
        self.thread: ThreadKind = local.pace.kind
        self.source = lines.here()
        self.last_ns = 0  # the last call that built no graph
        self.ended: Timed | None = None  # for a span: its last call, until the next begins
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # those that it has run
        self.is_too_costly = False  # to trace


class Observer(Protocol):
    """The observer of each call's start and end."""

    def call_began(self, call: "Timed") -> int:
        """Returns the number of the profiler's window that the call is in, or 0."""

    def before_graph(self, call: "Timed", concrete: Any) -> None: ...

    def call_ended(self, call: "Timed", before: "Timed | None") -> None:
        """`before` is the previous call, whose gap ended when this one began."""

    def call_abandoned(self, call: "Timed") -> None: ...


class Timed:
    """One timed call. Its gap lasts until its thread's next step, or for a span until the same span."""

    __slots__ = (
        *("began", "call", "disturbed", "ended", "gap", "graph", "grew", "input", "input_before"),
        *("is_warming", "items", "lead_time", "observer", "pace", "state", "step", "warmings", "window"),
    )

    def __init__(self, observer: Observer, step: Step, items: float = 0) -> None:
        self.observer, self.step, self.items = observer, step, items
        self.graph = self.window = 0
        self.grew = False
        self.lead_time: LeadTime | None = None

    def __enter__(self) -> "Timed":
        step, pace = self.step, local.pace
        if step.kind != "loop":
            pace.has_stepped, body, pace.body = True, pace.body, None
            if body:
                body.abandon()
        self.pace, self.call, self.warmings = pace, step.calls + 1, pace.warmings
        step.calls, self.is_warming = self.call, self.call == 1
        self.window = self.observer.call_began(self)
        holder = step if step.kind == "span" else pace
        before, holder.ended = holder.ended, None
        if step.kind not in ("span", "loop"):
            pace.call = self
        self.disturbed = -1 if disturbance.is_profiling else disturbance.count
        self.input_before, self.began = pace.input, pace.now()
        self.gap = before
        return self

    def __exit__(self, *error: object) -> None:
        self.end(self.pace.now() - self.began)

    def end(self, nanoseconds: int) -> None:
        step, pace = self.step, self.pace
        self.ended, self.input = self.began + nanoseconds, min(nanoseconds, pace.input - self.input_before)
        self.state = CallState.PLAIN if self.disturbed == disturbance.count else CallState.TRACED
        self.is_warming |= self.warmings != pace.warmings
        if self.is_warming:
            self.state = CallState.WARMING
        else:
            step.last_ns = nanoseconds
        before, self.gap = self.gap, None
        if step.kind == "span":
            step.ended = self
        else:
            pace.call, pace.ended = None, self
        self.observer.call_ended(self, before if before and before.pace is pace else None)

    def abandon(self) -> None:
        """Takes the call back. It was no step after all, since the data had run out."""
        self.step.calls -= 1
        self.pace.call, self.pace.ended = None, self.gap
        self.observer.call_abandoned(self)

    def interval(self) -> Interval:
        end_us = time.time_ns() // 1000
        start_us = end_us - (self.ended - self.began) // 1000
        return Interval(
            self.step.name, self.call, start_us, end_us, self.graph, self.is_warming, self.input // 1000
        )
