"""TensorFlow's profiler in one process, opened and closed in windows.

Needs `_pywrap_profiler.ProfilerSession`, and for the sizes of transfers two symbols of the C++ library.
"""

import contextlib
import ctypes
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.events import Notice, Profile
from launcher.protocol import Window, WindowReady
from launcher.task.channel import Channel
from launcher.task.hooks import Function, around, need
from launcher.task.tracing import xspace

LONGEST_WINDOW_S = 30
# A received tensor's size comes from its allocation. Without oneDNN, which TensorFlow turns on for some CPUs
# only, allocations are recorded only between these two calls, and Python has no binding for them.
_RECORD_ALLOCATIONS = "_ZN3tsl23EnableCPUAllocatorStatsEv"
_IGNORE_ALLOCATIONS = "_ZN3tsl24DisableCPUAllocatorStatsEv"


class Profiler:
    def __init__(self, channel: Channel) -> None:
        self.is_usable = False
        self._channel = channel
        self._lock = threading.RLock()
        self._session: Any = None
        channel.handlers[Window] = self._obey
        channel.on_tick.append(self._close_if_overdue)

    def open(self, window: int) -> None:
        with self._lock:
            if self._session or not self.is_usable:
                return
            self._window, self._opened = window, time.monotonic()
            # Named now, made when it is needed: a killed task then leaves nothing behind.
            self._folder = f"{tempfile.gettempdir()}/tf-launch-profile-{uuid.uuid4().hex}"
            session = self._new_session()
            self._began_ns = time.time_ns()
            session.start(self._folder, {"host_tracer_level": 2, "python_tracer_level": 0})
            self._session = session
            self._call_native(_RECORD_ALLOCATIONS)

    def close(self, annotate: Callable[[Profile], None] | None = None) -> int:
        """Send the window's profile, and return how many ops it has."""
        with self._lock:
            session, self._session = self._session, None
            if not session:
                return 0
            self._call_native(_IGNORE_ALLOCATIONS)
            times_ns = self._began_ns, time.time_ns()
            try:
                Path(self._folder).mkdir(mode=0o700)
                session.export_to_tb()  # The only way to get at the whole profile.
                data = next(Path(self._folder).rglob("*.xplane.pb")).read_bytes()
            finally:
                shutil.rmtree(self._folder, ignore_errors=True)
            profile = xspace.to_profile(data, self._window, self._channel.task, *times_ns)
            if annotate:
                annotate(profile)
            self._channel.send(profile)
            return len(profile.ops)

    def install(self) -> None:
        """A process has one profiler. If the script wants it, it is the script's from then on."""
        from tensorflow.python.profiler.internal import _pywrap_profiler as native

        need(native.ProfilerSession, "start", "export_to_tb")
        self._library, self._new_session = ctypes.CDLL(native.__file__), native.ProfilerSession

        @around(native, "ProfilerSession")
        @around(native, "start_server")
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

    def _close_if_overdue(self) -> None:
        if self._session and time.monotonic() - self._opened > LONGEST_WINDOW_S + 1:
            self.close()
