"""Carrying tasks' output to the supervisor, and its input to the lead, in bounded memory."""

import contextlib
import functools
import os
import queue
import selectors
import threading
from collections.abc import Callable

from launcher.records.events import Message
from launcher.records.pipes import write_all
from launcher.records.protocol import InputTaken, Output, Stream

_CHUNK = 1 << 16
_UNWRITTEN_LIMIT = 1 << 19
_PIPE_CAPACITY_LIMIT = 1 << 20


class OutputRelay:
    """Relays one stream with backpressure: if the supervisor falls behind, the task's writes block."""

    def __init__(
        self,
        task: str,
        stream: Stream,
        fd: int,
        selector: selectors.BaseSelector,
        send: Callable[[Message], None],
    ) -> None:
        self._output = functools.partial(Output, stream, task=task)
        self._fd, self._selector, self._send = fd, selector, send
        self._unwritten = 0
        self._open = True
        self._watching = False
        self._adjust()

    def written(self, count: int) -> None:
        self._unwritten -= count
        self._adjust()

    def drain(self) -> None:
        """Read what a task left behind. Bounded, since a process that it started may still be writing."""
        left = _PIPE_CAPACITY_LIMIT
        while left > 0 and (count := self._read()):
            left -= count

    def close(self) -> None:
        if self._open:
            self._open = False
            self._adjust()
            os.close(self._fd)

    def _read(self) -> int:
        if not self._open:
            return 0
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # A pseudo-terminal gives EIO in place of EOF.
            data = b""
        if data:
            self._send(self._output(data))
            self.written(-len(data))
        else:
            self.close()
        return len(data)

    def _adjust(self) -> None:
        wanted = self._open and self._unwritten < _UNWRITTEN_LIMIT
        if wanted and not self._watching:
            self._selector.register(self._fd, selectors.EVENT_READ, self._read)
        elif self._watching and not wanted:
            self._selector.unregister(self._fd)
        self._watching = wanted


class InputRelay:
    """Feeds the lead's stdin on another host. The supervisor sends a chunk when the last was taken."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.far_end, fd = os.pipe()
        self.chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._feed, args=(fd, send), daemon=True).start()

    def _feed(self, fd: int, send: Callable[[Message], None]) -> None:
        with contextlib.suppress(OSError):
            while data := self.chunks.get():
                write_all(fd, data)
                send(InputTaken())
        os.close(fd)
