"""Sending snapshots to the launcher in the background, and fetching them from it."""

import _thread
import queue
import threading
import time
from collections.abc import Callable, Iterable

from launcher.records.protocol import LoadSnapshot, SaveSnapshot
from launcher.task.channel import Channel

Encode = Callable[[], Iterable[bytes]]
_PIECE_BYTES = 1 << 20
_SHARE_OF_TIME = 0.004  # The launcher and the agent work about as long again.
_LEAST_PAUSE_S = 1


class SnapshotStore:
    def __init__(self, channel: Channel, warn: Callable[[str], None], has_earlier: bool) -> None:
        self.has_earlier = has_earlier
        self.calls = 0  # of `fit`
        self.saved_models: set[bytes] = set()  # the paths that those calls have saved to, or restored
        self._channel, self._warn = channel, warn
        self._saved: queue.SimpleQueue[SaveSnapshot] = queue.SimpleQueue()
        self._loaded: queue.SimpleQueue[LoadSnapshot] = queue.SimpleQueue()
        channel.handlers[SaveSnapshot], channel.handlers[LoadSnapshot] = self._saved.put, self._loaded.put
        self._waiting: dict[int, tuple[Encode, float]] = {}
        self._changed = threading.Condition()
        self._is_sending = False
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        """Whether one more snapshot would keep their cost under 1% of the time."""
        return not self._is_sending and time.monotonic() >= self._due

    def save(self, number: int, encode: Encode, spent_s: float) -> None:
        """Queues a snapshot. It replaces one of the same call of `fit` that has not been sent yet."""
        with self._changed:
            self._waiting[number] = encode, spent_s
            if not self._is_sending:
                self._is_sending = True
                _thread.start_new_thread(self._send_all, ())

    def flush(self) -> None:
        with self._changed:
            while self._is_sending and self._channel.connected:
                self._changed.wait(0.5)

    def load(self, number: int) -> bytes:
        data = bytearray()
        while self.has_earlier and self._channel.connected:
            self._channel.send(LoadSnapshot(number, len(data)))
            while (piece := self._loaded.get()).number != number or piece.offset != len(data):
                pass  # the answer to a request that was interrupted
            if not piece.data:
                break
            data += piece.data
        return bytes(data)

    def _send_all(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._is_sending = False
                    return self._changed.notify_all()
                encode, spent_s = self._waiting.pop(number := next(iter(self._waiting)))
            began = time.monotonic()
            try:
                problem = "" if self._write_to_shared_disk(number, encode) else self._send(number, encode)
            except Exception as error:  # such as too little memory
                problem = repr(error)
            del encode
            if problem:
                self._warn(
                    f"warning: a snapshot could not be kept ({problem}), so a loss would cost more work"
                )
            now = time.monotonic()
            self._due = now + max(_LEAST_PAUSE_S, (spent_s + now - began) / _SHARE_OF_TIME)

    def _write_to_shared_disk(self, number: int, encode: Encode) -> bool:
        """Fills the launcher's file directly, which is several times as fast. False if it is out of reach."""
        try:
            with open(self._ask(SaveSnapshot(number, 0)).path, "r+b") as file:
                length = sum(map(file.write, encode()))
        except OSError:
            return False
        return not self._ask(SaveSnapshot(number, length, is_last=True)).problem

    def _send(self, number: int, encode: Encode) -> str:
        """Returns why the snapshot could not be kept, or nothing."""
        offset, unsent = 0, bytearray()
        for part in encode():
            unsent += part
            while len(unsent) > _PIECE_BYTES:
                if problem := self._ask(SaveSnapshot(number, offset, bytes(unsent[:_PIECE_BYTES]))).problem:
                    return problem
                offset += _PIECE_BYTES
                del unsent[:_PIECE_BYTES]
        return self._ask(SaveSnapshot(number, offset, bytes(unsent), is_last=True)).problem

    def _ask(self, piece: SaveSnapshot) -> SaveSnapshot:
        self._channel.send(piece)
        return self._saved.get()
