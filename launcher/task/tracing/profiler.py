"""TensorFlow's profiler in one process, opened and closed in windows."""

import contextlib
import ctypes
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.internals import table
from launcher.internals.hooks import Function
from launcher.records.events import Notice, Profile
from launcher.records.protocol import Window, WindowReady
from launcher.task.channel import Channel
from launcher.task.tracing import xspace
from launcher.task.tracing.growth import Growth
from launcher.task.tracing.pace import disturbance
from launcher.task.tracing.sampling import LONGEST_WINDOW_S

_MOST_BYTES = 12_000_000
_CLOCK_READINGS = 3  # The thread may be preempted during one.


def record_wall_clock() -> None:
    """Ties the profile's times to the wall clock. On a busy machine the profiler starts milliseconds late."""
    import tensorflow as tf

    for _ in range(_CLOCK_READINGS):
        with tf.profiler.experimental.Trace(xspace.CLOCK_EVENT, ns=time.time_ns()):
            pass


class Profiler:
    def __init__(self, channel: Channel, scratch: str, is_bounded: bool) -> None:
        """`scratch` is a folder's name. The agent removes that folder, also after a kill."""
        self.is_usable = self.has_dropped = False
        self._channel, self._scratch, self._is_bounded = channel, scratch, is_bounded
        self._lock = threading.RLock()
        self._session: Any = None
        channel.handlers[Window] = self._obey
        channel.on_tick.append(self._watch)

    def open(self, window: int) -> None:
        with self._lock:
            if self._session or not self.is_usable:
                return
            self._window, self._opened = window, time.monotonic()
            self._folder = f"{self._scratch}/{uuid.uuid4().hex}"
            self._memory = Growth(is_wary=self.has_dropped)
            session = self._new_session()
            self._began_ns = time.time_ns()
            session.start(self._folder, {"host_tracer_level": 2, "python_tracer_level": 0})
            record_wall_clock()
            self._session, disturbance.is_profiling = session, True
            disturbance.count += 1
            self._call_native(table.RECORD_ALLOCATIONS)

    @property
    def is_full(self) -> bool:
        return bool(self._session) and self._is_bounded and self._memory.is_enough()

    def close(self, annotate: Callable[[Profile], None] | None = None, is_wanted: bool = True) -> int:
        """Send the window's profile, and return how many ops it has."""
        with self._lock:
            session, self._session = self._session, None
            if not session:
                return 0
            try:
                self._call_native(table.IGNORE_ALLOCATIONS)
                if not is_wanted:
                    return 0
                times_ns = self._began_ns, time.time_ns()
                data = (
                    None if self._is_bounded and self._memory.is_too_much_to_read() else self._export(session)
                )
                del session  # That stops one that was not exported, and costs nothing.
                if data is None:
                    self.has_dropped = True
                    return 0
                profile = xspace.to_profile(data, self._window, self._channel.task, *times_ns)
                if annotate:
                    annotate(profile)
                self._channel.send(profile)
                return len(profile.ops)
            finally:
                disturbance.is_profiling = False

    def _export(self, session: Any) -> bytes | None:
        try:
            Path(self._scratch).mkdir(mode=0o700, exist_ok=True)
            Path(self._folder).mkdir()
            session.export_to_tb()  # The only way to get at the whole profile.
            path = next(Path(self._folder).rglob("*.xplane.pb"))
            return None if self._is_bounded and path.stat().st_size > _MOST_BYTES else path.read_bytes()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def install(self) -> None:
        """Hooks the profiler. A process has only one, so if the script starts it, we stop using it."""
        self._library = ctypes.CDLL(table.PROFILER_SESSION.owner.__file__)
        self._new_session = table.PROFILER_SESSION.get()

        @table.PROFILER_SESSION.around
        @table.PROFILER_SERVER.around
        def give_way(original: Function, *args: Any) -> Any:
            if self.is_usable:
                self.is_usable = False
                self._channel.safely(self.close)
                self._channel.send(
                    Notice(f"{self._channel.task} uses the profiler itself, so launch stopped")
                )
            return original(*args)

        self.is_usable = True

    def _call_native(self, symbol: str) -> None:
        with contextlib.suppress(AttributeError):  # The report notes the sizes that are then missing.
            self._library[symbol]()

    def _obey(self, order: Window) -> None:
        try:
            self.close()
            if order.open:
                self.open(order.number)
        finally:
            self._channel.send(WindowReady(order.number, order.open))

    def _watch(self) -> None:
        """Closes a window that is too old or too large. No graph bounds what eager code records."""
        if self._session:
            is_overdue = time.monotonic() - self._opened > LONGEST_WINDOW_S + 1
            if is_overdue or (self._is_bounded and self._memory.is_too_much_to_hold()):
                self.close()
