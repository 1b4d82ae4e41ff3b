"""Sums and messages between hosts, as TensorFlow's own collective ops. Any wait may raise its OpError."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.collectives import encoding
from launcher.internals import tensorflow as internals
from launcher.internals.collectives import EagerContext

MOST_BYTES = 1 << 26  # in one op; no tensor over 2 GiB can be sent
# A strategy counts its keys from 1, so ours are large. Concurrent ops need distinct keys, even across groups.
_GROUPS, _LINK_KEYS, _SUM_KEYS = 1 << 20, 1 << 29, 1 << 30
_KEYS_A_LINK = 1 << 10
_EXACT_LENGTHS = 256
_HEAD_BYTES = 1 << 12
_WAITING = ("communication_hint", "auto", "timeout_seconds", 0.0)


class Network:
    """All-reduces between hosts. They reuse instance keys, which TensorFlow ties to a shape for ever."""

    def __init__(self, context: EagerContext, generation: int, hosts: int) -> None:
        self.context, self._offset, self._hosts = context, _offset(generation), hosts
        self._keys: dict[tuple[int, Any], list[Any]] = {}

    def all_reduce(self, vector: Any) -> Any:
        """The sum of the hosts' vectors. One worker of each host calls it."""
        length = len(vector)
        if (length, vector.dtype) not in self._keys and len(self._keys) >= _EXACT_LENGTHS:
            vector = np.pad(vector, (0, _rounded(length) - length))
        if (kind := (len(vector), vector.dtype)) not in self._keys:
            self._keys[kind] = _constants(
                self._hosts, _GROUPS + self._offset, _SUM_KEYS + self._offset + len(self._keys)
            )
        (tensor,) = _constants(vector)
        attrs = ("T", tensor.dtype.as_datatype_enum, "merge_op", "Add", "final_op", "Id", *_WAITING)
        inputs = [tensor, *self._keys[kind]]
        total = self.context.execute("CollectiveReduceV2", inputs, *attrs, "Nordering_token", 0)
        return internals.view(total)[:length]


class _Link:
    """A connection from the lead to one worker. Each message begins with a head of fixed length."""

    def __init__(self, context: EagerContext, generation: int, rank: int) -> None:
        self._context, self._offset, self._rank = context, _offset(generation), rank
        self._keys: dict[int, list[Any]] = {}
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="launch link", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        raise NotImplementedError

    def _keys_for(self, length: int) -> list[Any]:
        if length not in self._keys:
            key = _LINK_KEYS + self._offset + self._rank * _KEYS_A_LINK + len(self._keys)
            self._keys[length] = _constants(2, _GROUPS + self._offset + self._rank, key)
        return self._keys[length]


class Sender(_Link):
    """The lead's end of a link. It sends in the background, so a loss only shows at the next sum."""

    def send(self, value: object) -> None:
        self._queue.put(encoding.encode(value))

    def close(self, timeout: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        with contextlib.suppress(tf.errors.OpError):
            while pieces := self._queue.get():
                length = 64 + sum(map(len, pieces))
                pieces.insert(0, np.full(8, length, np.int64).data.cast("B"))
                data, at = encoding.joined(pieces, sum(lengths := _lengths(length))), 0
                for each in lengths:
                    inputs = [*_constants(data[at : at + each].view(np.int32)), *self._keys_for(each)]
                    attrs = ("T", tf.int32.as_datatype_enum, *_WAITING)
                    self._context.execute("CollectiveBcastSendV2", inputs, *attrs)
                    at += each


class Receiver(_Link):
    """A worker's end of a link. It receives in the background, until a message is None."""

    def __init__(
        self, context: EagerContext, generation: int, rank: int, on_arrival: Callable[[Any], None]
    ) -> None:
        self._on_arrival = on_arrival
        super().__init__(context, generation, rank)

    def receive(self) -> Any:
        if isinstance(value := self._queue.get(), tf.errors.OpError):
            raise value
        return value

    def _run(self) -> None:
        value = True
        try:
            while value is not None:
                head = self._fetch(_HEAD_BYTES)
                rest = map(self._fetch, _lengths(int(head[:8].view(np.int64)[0]))[1:])
                self._on_arrival(value := encoding.decode(np.concatenate([head, *rest])[64:]))
                self._queue.put(value)
        except tf.errors.OpError as error:
            self._queue.put(error)

    def _fetch(self, length: int) -> Any:
        inputs = [*self._keys_for(length), *_constants(np.array([length // 4], np.int32))]
        attrs = ("T", tf.int32.as_datatype_enum, "Tshape", tf.int32.as_datatype_enum, *_WAITING)
        return internals.view(self._context.execute("CollectiveBcastRecvV2", inputs, *attrs)).view(np.uint8)


def _offset(generation: int) -> int:
    """The offset of a generation's keys. A host that was cut off may still be using an earlier one's."""
    return generation % 32 << 24


def _lengths(total: int) -> list[int]:
    whole, rest = divmod(max(0, total - _HEAD_BYTES), MOST_BYTES)
    return [_HEAD_BYTES, *[MOST_BYTES] * whole, *[_rounded(rest)] * bool(rest)]


def _rounded(length: int) -> int:
    """The length rounded up, to one of 16 values for each power of two."""
    return length + -length % (1 << max(6, length.bit_length() - 5))


def _constants(*values: Any) -> list[Any]:
    with tf.device("/device:CPU:0"):
        return [tf.constant(value) for value in values]
