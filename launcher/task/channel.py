"""The socket over which a task and its agent exchange messages."""

import _thread
import contextlib
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from launcher.guard import loopback
from launcher.records.events import Message, Note, Notice
from launcher.records.pipes import Lines, write_all
from launcher.records.protocol import Lock, decode, encode
from launcher.text import encodable

_TICK_S = 0.1
_MOST_NOTES = 20
_Result = TypeVar("_Result")


class Channel:
    def __init__(self, fd: int, task: str) -> None:
        self.task = task
        self.connected = True
        self.handlers: dict[type[Message], Callable[[Any], None]] = {Lock: lambda _: loopback.lock()}
        self.on_tick: list[Callable[[], None]] = []
        self.listener = 0  # its thread
        self._noted: set[str] = set()
        self._fd, self._socket = fd, os.fstat(fd)
        self._sending = threading.RLock()
        os.register_at_fork(after_in_child=self._disconnect)

    def send(self, message: Message) -> None:
        if self._is_still_ours():
            message.task = self.task
            data = b"\n" + encode(message)  # Ends whatever else the script wrote here.
            # A signal handler that raised half-way through a line would garble all that follows.
            with self._sending, contextlib.suppress(OSError):
                blocked = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
                try:
                    write_all(self._fd, data)
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def note(self, text: str) -> None:
        if text not in self._noted and len(self._noted) < _MOST_NOTES:
            self._noted.add(text)
            self.send(Note(encodable(text)))

    def listen_in_background(self) -> None:
        _thread.start_new_thread(self.listen, ())  # Not threading.Thread, which a script would see listed.

    def listen(self) -> None:
        self.listener, lines = threading.get_ident(), Lines()
        incoming = select.poll()
        incoming.register(self._fd, select.POLLIN)
        next_tick = 0.0
        while True:
            is_readable = incoming.poll(_TICK_S * 1000)
            if not self._is_still_ours():
                return
            if is_readable:
                chunk = b""
                with contextlib.suppress(OSError):
                    chunk = os.read(self._fd, 1 << 16)
                if not chunk:  # The agent and its reaper were both killed.
                    os.killpg(0, signal.SIGKILL)
                for message in map(decode, lines.feed(chunk)):
                    if handler := self.handlers.get(type(message)):
                        self.safely(handler, message)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_S / 2
                for tick in self.on_tick:
                    self.safely(tick)

    def safely(self, function: Callable[..., _Result], *arguments: object) -> _Result | None:
        """Calls the function, and turns any error into a notice: measuring must not end the user's job."""
        try:
            return function(*arguments)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            self.send(Notice(encodable(f"some timing data was lost: {error!r} in {where.name}")))
            return None

    def _is_still_ours(self) -> bool:
        """Checks the descriptor. A script may close it, and its next file may get the same number."""
        try:
            self.connected = self.connected and os.path.samestat(os.fstat(self._fd), self._socket)
        except OSError:
            self.connected = False
        return self.connected

    def _disconnect(self) -> None:
        """Closes the channel in a process that the script has forked, which must not speak as the task."""
        if self._is_still_ours():
            self.connected = False
            os.close(self._fd)
