"""Writing to pipes and sockets, and splitting what is read from them into lines."""

import os
import queue
import select
import threading

from launcher.records.events import Message
from launcher.records.protocol import encode


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # Whoever shares the descriptor made it non-blocking.
            writable = select.poll()
            writable.register(fd, select.POLLOUT)
            writable.poll()


class Lines:
    """Splits a stream of chunks into lines."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        self._partial += chunk
        if b"\n" not in chunk:
            return []
        *lines, rest = bytes(self._partial).split(b"\n")
        self._partial = bytearray(rest)
        return lines


class Outbox:
    """Writes from a thread of its own, so that a dead link never blocks the sender."""

    def __init__(self, fd: int) -> None:
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drain, args=(fd,), daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        self._queue.put(encode(message))

    def close(self, timeout: float = 0) -> None:
        self._queue.put(None)
        self._thread.join(timeout)

    def _drain(self, fd: int) -> None:
        try:
            while (data := self._queue.get()) is not None:
                write_all(fd, data)
        except OSError:
            pass  # The reading side notices that the peer is gone.
        finally:
            os.close(fd)
