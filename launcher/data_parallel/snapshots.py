"""A snapshot of a `fit`, as MessagePack. It is stored data: add fields with defaults, and rename none."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tensorflow as tf

FORMAT = 1
_DEEPEST = 20
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class Array(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def of(cls, value: Any) -> "Array":
        array = np.asarray(value)
        if array.dtype.kind in "OSUMm" or array.dtype.names:
            raise TypeError("it is not an array of numbers")
        return cls(array.dtype.name, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def value(self) -> Any:
        return np.frombuffer(self.data, tf.as_dtype(self.dtype).as_numpy_dtype).reshape(self.shape).copy()


class Appended(NamedTuple):
    offset: int
    data: bytes


class Stamp(NamedTuple):
    size: int
    modified_ns: int


class Snapshot(msgspec.Struct, kw_only=True):
    format: int
    identity: dict[str, int]  # a checksum of each part of the `fit` that a resumed call must match
    epoch: int
    step: int | None  # the steps of the epoch that have ended, or None once the epoch itself has
    stops: bool  # `stop_training`
    logs: bytes  # of that step or epoch. This and the other bytes are as from `encode_plain`.
    variables: dict[str, Array]
    callbacks: list[dict[str, bytes]]  # what each has changed, as `callback_state.py` names it
    files: dict[int, bytes] = {}  # by callback: its CSV log
    stamps: dict[bytes, Stamp | None] = {}  # by path: the models that callbacks have saved; None if kept
    models: dict[bytes, bytes] = {}  # by path: the files of those that are kept
    saved: list[bytes] = []  # once the call has ended: the paths of those not kept, nor ModelCheckpoint's
    written: dict[bytes, bytes | Stamp] = {}  # by path: the other files that callbacks have written
    updated: set[bytes] = set()  # the paths of those that they had read first
    texts: dict[bytes, bytes] = {}  # parts of all these paths, by the script's name for them
    appended: dict[bytes, Appended] = {}  # by path: what callbacks have added to the end of a file
    random: bytes = b""
    draws: dict[str, dict[int, Array]] = {}  # the counters of each graph's random ops


class _Version(msgspec.Struct):
    format: int


def encode(snapshot: Snapshot) -> Iterator[bytes]:
    """The snapshot's bytes, one variable at a time, so that a large model is never in memory twice."""
    fields = msgspec.structs.asdict(snapshot)
    variables = fields.pop("variables")
    # The last byte is the empty map, which gives way to the header of a map with all of the variables.
    yield msgspec.msgpack.encode(fields | {"variables": {}})[:-1] + b"\xdf" + len(variables).to_bytes(4)
    for name_and_array in variables.items():
        yield from map(msgspec.msgpack.encode, name_and_array)


def decode(data: bytes) -> Snapshot:
    """The snapshot in these bytes. Raises a ValueError that says why it cannot be read."""
    try:
        if msgspec.msgpack.decode(data, type=_Version).format > FORMAT:
            raise ValueError("a later release of tf-launch made it")
        return msgspec.msgpack.decode(data, type=Snapshot)
    except msgspec.DecodeError:
        raise ValueError("it is damaged") from None


def encode_plain(value: Any) -> bytes | None:
    """The value as bytes, or None unless it is made of numbers, text, arrays and built-in collections."""
    try:
        return msgspec.msgpack.encode(_tagged(value, _DEEPEST))
    except (TypeError, OverflowError, UnicodeError):
        return None


def decode_plain(data: bytes) -> Any:
    return _untagged(msgspec.msgpack.decode(data))


def _tagged(value: Any, depth: int) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        tag = "tensor" if tf.is_tensor(value) else "array" if kind is np.ndarray else "number"
        return [tag, Array.of(value)]
    if depth and kind in _COLLECTIONS.values():
        return [kind.__name__, [_tagged(each, depth - 1) for each in value]]
    if depth and kind is collections.deque:
        return ["deque", _tagged((list(value), value.maxlen), depth)]
    if depth and kind in (dict, collections.defaultdict, collections.OrderedDict, collections.Counter):
        return ["dict", _tagged(list(value.items()), depth)]
    raise TypeError(kind)


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, content = value
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(_untagged, content))
    if tag in ("deque", "dict"):
        return collections.deque(*_untagged(content)) if tag == "deque" else dict(_untagged(content))
    array = Array(*content).value()
    return tf.constant(array) if tag == "tensor" else array if tag == "array" else array[()]
