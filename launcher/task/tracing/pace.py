"""What each thread spends on input and on our tracing, so that steps and gaps can leave it out."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from launcher.records.events import ThreadKind


class Pace:
    """One thread's running totals, in nanoseconds."""

    __slots__ = (
        "body",
        "call",
        "ended",
        "has_stepped",
        "ident",
        "input",
        "is_looping",
        "is_untimed",
        "iterator",
        "kind",
        "tracing",
        "warmings",
    )

    def __init__(self) -> None:
        thread = threading.current_thread()
        is_helper = thread.name.startswith("QueueRunnerThread") or hasattr(thread, "run_loop")
        is_main = thread is threading.main_thread()
        self.kind: ThreadKind = "main" if is_main else "helper" if is_helper else "other"
        self.ident = threading.get_ident()
        self.input = self.tracing = 0
        self.is_untimed = self.is_looping = False
        self.warmings = 0  # calls that built a graph
        self.body: Any = None  # the turn of an eager loop that is under way, unless it proves to hold a step
        self.iterator, self.has_stepped = 0, False  # the id of the last one read, and whether a step followed
        self.call: Any = None  # the call into TensorFlow that is under way; it holds those made meanwhile
        self.ended: Any = None  # the last such call, until the next begins

    def now(self) -> int:
        """A clock that stands still while we trace."""
        return time.perf_counter_ns() - self.tracing


class _Local(threading.local):
    def __init__(self) -> None:
        self.pace = Pace()


local = _Local()
main = local.pace


class _Disturbance:
    """Tells traced calls: one was slowed if it began while profiling, or if `count` changed during it."""

    count = 0
    is_profiling = False


disturbance = _Disturbance()


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Leaves the block's Session calls untimed, since they are not the job's own."""
    pace = local.pace
    before, pace.is_untimed = pace.is_untimed, True
    try:
        yield
    finally:
        pace.is_untimed = before


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    pace = local.pace
    began = pace.now()
    disturbance.count += 1
    try:
        yield
    finally:
        pace.tracing += pace.now() - began


@contextlib.contextmanager
def waiting_for_input() -> Iterator[None]:
    pace = local.pace
    began, before = pace.now(), pace.input
    try:
        yield
    finally:
        pace.input = before + pace.now() - began
