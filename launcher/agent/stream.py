"""Bytes in both directions that outlast the connections which carry them.

Each end keeps what it has sent until the other has passed it on, and sends that again over a new connection.
"""

import contextlib
import os
import select
import struct
import time
from collections.abc import Callable

_GREETING = b"\0tf-launch\0"  # What comes before it was printed by a wrapper around Python.
_HEADER = struct.Struct("!QQI")  # where the payload begins, how much has been passed on, the payload's length
_PIECE_BYTES = 1 << 16
_WINDOW_BYTES = 1 << 22
_BEAT_S = 0.5


class Stream:
    """One end of the resumable stream. It is pure: it has no descriptor and no clock."""

    def __init__(self) -> None:
        self.unconfirmed = bytearray()  # Append to send.
        self.arrived = bytearray()  # Remove what has been passed on.
        self._confirmed = self._received = self._told = 0
        self.reconnect()

    def reconnect(self) -> None:
        self._sent = self._confirmed
        self._partial = bytearray()
        self._has_greeted = self.is_greeted = False

    @property
    def has_news(self) -> bool:
        is_unsent = self._sent < self._confirmed + len(self.unconfirmed)
        return is_unsent or self._passed_on - self._told >= _PIECE_BYTES or not self._has_greeted

    @property
    def _passed_on(self) -> int:
        return self._received - len(self.arrived)

    def frame(self) -> bytes:
        start = self._sent - self._confirmed
        payload = self.unconfirmed[start : start + _PIECE_BYTES]
        greeting, self._has_greeted = b"" if self._has_greeted else _GREETING, True
        offset, self._sent, self._told = self._sent, self._sent + len(payload), self._passed_on
        return greeting + _HEADER.pack(offset, self._told, len(payload)) + payload

    def feed(self, chunk: bytes) -> None:
        self._partial += chunk
        if not self.is_greeted and _GREETING in self._partial:
            self._partial, self.is_greeted = self._partial.partition(_GREETING)[2], True
        while self.is_greeted and len(self._partial) >= _HEADER.size:
            offset, confirmed, length = _HEADER.unpack_from(self._partial)
            if len(self._partial) < (end := _HEADER.size + length):
                return
            new = self._partial[_HEADER.size + self._received - offset : end]
            self.arrived += new
            self._received += len(new)
            del self._partial[:end], self.unconfirmed[: confirmed - self._confirmed]
            self._confirmed, self._sent = confirmed, max(self._sent, confirmed)


class Pump:
    """Carries a Stream between a pair of lasting pipes and one connection after another."""

    def __init__(self, source: int, sink: int) -> None:
        self.heard = time.monotonic()
        self._source, self._sink = source, sink
        self._stream = Stream()
        self._is_source_open = True
        os.set_blocking(sink, False)

    @property
    def is_connected(self) -> bool:
        return self._stream.is_greeted

    @property
    def is_done(self) -> bool:
        """Whether the source has ended, and the other end has confirmed all of its bytes."""
        return not (self._is_source_open or self._stream.unconfirmed)

    def run(self, incoming: int, outgoing: int, keep_going: Callable[[], bool]) -> None:
        """Carries bytes both ways until the connection ends, or `keep_going` returns False."""
        try:
            with contextlib.suppress(ConnectionError):
                self._carry(incoming, outgoing, keep_going)
        finally:
            self._stream.reconnect()

    def _carry(self, incoming: int, outgoing: int, keep_going: Callable[[], bool]) -> None:
        stream, frame, next_beat = self._stream, b"", 0.0
        os.set_blocking(outgoing, False)
        while keep_going():
            if not frame and (stream.has_news or time.monotonic() >= next_beat):
                frame, next_beat = stream.frame(), time.monotonic() + _BEAT_S
            has_room = self._is_source_open and len(stream.unconfirmed) < _WINDOW_BYTES
            ready = _ready(
                [incoming] + [self._source] * has_room,
                [outgoing] * bool(frame) + [self._sink] * bool(stream.arrived),
            )
            if incoming in ready:
                if not (chunk := os.read(incoming, _PIECE_BYTES)):
                    return
                stream.feed(chunk)
                self.heard = time.monotonic() if stream.is_greeted else self.heard
            if self._source in ready:
                stream.unconfirmed += (chunk := os.read(self._source, _PIECE_BYTES))
                self._is_source_open = bool(chunk)
            if outgoing in ready:
                frame = frame[os.write(outgoing, frame) :]
            if self._sink in ready:
                self._pass_on()

    def _pass_on(self) -> None:
        arrived = self._stream.arrived
        try:
            del arrived[: os.write(self._sink, arrived)]
        except BrokenPipeError:  # Its reader has ended, and what that wrote may still be on its way.
            arrived.clear()


def _ready(readers: list[int], writers: list[int]) -> set[int]:
    poll = select.poll()
    for fds, event in ((readers, select.POLLIN), (writers, select.POLLOUT)):
        for fd in fds:
            poll.register(fd, event)
    return {fd for fd, _ in poll.poll(100)}
