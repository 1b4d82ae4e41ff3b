"""Files as messages, in either direction, for hosts that do not share a disk.

    sender:    Transfer   Offer          Pieces ...   Offer ...   Sent
    receiver:                    Wanted      Taken ...                   Received

The receiver says of each file where to begin, so nothing that it has is sent again. Few Pieces are on
their way at a time: memory stays flat, and other messages on the same line are not held up for long.
"""

import itertools
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from launcher.records.events import Message
from launcher.records.protocol import Entry, Offer, Piece, Pieces, Received, Sent, Taken, Transfer, Wanted
from launcher.staging.listing import Item

PIECE_BYTES = 1 << 18
_WINDOW = 16  # Pieces that have not been taken yet
_OFFERED_AT_ONCE = 1000
_PATIENCE_S = 600  # A host that is lost shows much sooner. This is for a disk that hangs.
_BEAT_S = 0.5

ToReceiver = Transfer | Offer | Pieces | Sent
ToSender = Wanted | Taken | Received
_Answer = TypeVar("_Answer", Wanted, Taken, Received)


class Failed(Exception):
    """The transfer was cancelled, or its other end gave up."""


@dataclass
class Progress:
    files: int = 0
    size: int = 0
    is_counted: bool = False  # Until then, `files` and `size` still grow.
    files_done: int = 0
    moved: int = 0  # bytes
    spared: int = 0  # bytes that the receiver had already
    signs: int = 0  # a counter that grows whenever the transfer makes progress

    def count(self, entry: Entry, offset: int | None) -> None:
        """Counts an entry for which the receiver has said what it needs."""
        self.files_done += offset is None and bool(entry.key)
        self.spared += entry.size if offset is None else offset

    def add(self, piece: Piece) -> None:
        self.files_done += piece.is_last
        self.moved += len(piece.data)


class Sender:
    def __init__(self, number: int, send: Callable[[Message], None]) -> None:
        self.number, self.progress = number, Progress()
        self._send = send
        self._answers: queue.SimpleQueue[ToSender] = queue.SimpleQueue()
        self._index = self._taken = 0
        self._is_called_off = False

    def hear(self, answer: ToSender) -> None:
        """Takes an answer from the receiver. Any thread may call it."""
        if answer.number == self.number:
            self.progress.signs += 1
            self._answers.put(answer)

    def call_off(self) -> None:
        self._is_called_off = True
        self.hear(Received(self.number, "it was called off"))

    def run(self, items: Callable[[], Iterator[Item]], on_counted: Callable[[], None] = lambda: None) -> None:
        """Returns once all is in place at the other end. Raises OSError for what cannot be read."""
        for _, entry in items():
            if self._is_called_off:
                raise Failed("it was called off")
            self.progress.files += bool(entry.key)
            self.progress.size += entry.size
            self.progress.signs += 1
        self.progress.is_counted = True
        on_counted()
        self._send(Transfer(self.number, self.progress.files, self.progress.size))
        rest = items()
        while batch := list(itertools.islice(rest, _OFFERED_AT_ONCE)):
            self._send(Offer(self.number, self._next_index(), [each.entry for each in batch]))
            offsets = self._wait_for(Wanted).offsets
            for each, offset in zip(batch, offsets, strict=True):
                self.progress.count(each.entry, offset)
            for pieces in _packed(batch, offsets):
                while self._index - self._taken >= _WINDOW:
                    self._wait_for(Taken)
                self._send(Pieces(self.number, self._next_index(), pieces))
                for piece in pieces:
                    self.progress.add(piece)
        self._send(Sent(self.number, self._next_index()))
        self._wait_for(Received)

    def _next_index(self) -> int:
        self._index += 1
        return self._index

    def _wait_for(self, kind: type[_Answer]) -> _Answer:
        while True:
            try:
                answer = self._answers.get(timeout=_PATIENCE_S)
            except queue.Empty:
                raise Failed(f"the other end did not answer for {_PATIENCE_S} s") from None
            if isinstance(answer, Received) and answer.problem:
                raise Failed(answer.problem)
            self._taken = answer.index if isinstance(answer, Taken | Wanted) else self._taken
            if isinstance(answer, kind):
                return answer


def _packed(batch: Sequence[Item], offsets: Sequence[int | None]) -> Iterator[list[Piece]]:
    """Reads the wanted data in pieces, and packs those of small files into one message."""
    pieces: list[Piece] = []
    size = 0
    for at, ((path, entry), offset) in enumerate(zip(batch, offsets, strict=True)):
        for piece in _read(path, entry, at, offset) if offset is not None else ():
            pieces.append(piece)
            if (size := size + len(piece.data)) >= PIECE_BYTES:
                yield pieces
                pieces, size = [], 0
    if pieces:
        yield pieces


def _read(path: str, entry: Entry, at: int, offset: int) -> Iterator[Piece]:
    """Reads a file up to the size that was offered, since a log may be growing."""
    with open(path, "rb", buffering=0) as file:
        is_last = False
        while not is_last:
            data = os.pread(file.fileno(), min(PIECE_BYTES, entry.size - offset), offset)
            is_last = not data or offset + len(data) == entry.size
            yield Piece(at, offset, data, is_last)
            offset += len(data)


class Destination(Protocol):
    """Where a Receiver puts files. Methods may raise OSError. Slow ones call `beat`, the heartbeat."""

    def begin(self, beat: Callable[[], None]) -> None: ...

    def want(self, entries: Sequence[Entry]) -> list[int | None]:
        """For each entry, the offset from which its data is needed, or None."""

    def write(self, entry: Entry, piece: Piece) -> None: ...

    def commit(self) -> None: ...


class Receiver:
    """The receiving end of one transfer after another. A new transfer ends the one before."""

    def __init__(self, destination: Destination, send: Callable[[Message], None]) -> None:
        self.progress = Progress()
        self.problem = ""
        self.is_complete = False
        self._destination, self._send = destination, send
        self._number: int | None = None  # of the one that is under way
        self._index = 0
        self._entries: list[Entry] = []
        self._beaten = 0.0

    def take(self, message: ToReceiver) -> None:
        try:
            if isinstance(message, Transfer):
                self._number, self._index, self.problem, self.is_complete = message.number, 0, "", False
                self.progress = Progress(message.files, message.size, is_counted=True)
                self._destination.begin(self._beat)
            elif message.number == self._number:
                self._go_on(message)
        except (OSError, ValueError, IndexError) as error:
            self._number, self.problem = None, str(error)
            self._send(Received(message.number, self.problem))

    def _go_on(self, message: Offer | Pieces | Sent) -> None:
        if message.index != self._index + 1:
            raise OSError("a part was lost on the way")
        self._index += 1
        self.progress.signs += 1
        match message:
            case Offer():
                self._entries, offsets = message.entries, self._destination.want(message.entries)
                for entry, offset in zip(message.entries, offsets, strict=True):
                    self.progress.count(entry, offset)
                self._send(Wanted(message.number, self._index, offsets))
            case Pieces():
                for piece in message.pieces:
                    self._destination.write(self._entries[piece.entry], piece)
                    self.progress.add(piece)
                    self._beat()
                self._send(Taken(message.number, self._index))
            case Sent():
                self._destination.commit()
                self._number, self.is_complete = None, True
                self._send(Received(message.number))

    def _beat(self) -> None:
        if self._number is not None and (now := time.monotonic()) - self._beaten > _BEAT_S:
            self._beaten = now
            self.progress.signs += 1
            self._send(Taken(self._number, max(0, self._index - 1)))
