"""Keeps rows that come again epoch after epoch on the workers of other hosts, so they stop crossing the link.

A row is known by its bytes, so this holds for any source and any order. The lead decides all that is kept.
"""

import collections
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_BYTES = 1 << 30  # on one worker
_MOST_ROWS = 1 << 20  # that the lead remembers
_LEAST_ROW_BYTES = 256


class Packed(NamedTuple):
    """An array in which cached rows are replaced by their numbers."""

    dtype: Any
    shape: tuple[int, ...]
    rows: list[int | bytes]
    to_keep: list[int]  # positions in `rows`


class Index:
    """The lead's record of each worker's cache. All that it packs must reach that worker, in order."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes, self._count = most_bytes, 0
        self._seen: set[int] = set()
        self._kept: dict[int, dict[bytes, int]] = collections.defaultdict(dict)
        self._bytes: collections.Counter[int] = collections.Counter()

    def pack(self, rank: int, array: Any) -> Any:
        """The array, or a Packed. A row is cached only once it repeats, so other data costs no memory."""
        rows = _rows(array)
        checksums = list(map(_checksum, rows))
        repeats = [each in self._seen for each in checksums]
        if len(self._seen) < _MOST_ROWS:
            self._seen.update(checksums)
        if not any(repeats):
            return array
        packed, kept = Packed(array.dtype, array.shape, [], []), self._kept[rank]
        for at, (row, is_repeated) in enumerate(zip(rows, repeats, strict=True)):
            key = hashlib.sha256(row).digest() if is_repeated else b""
            packed.rows.append(kept[key] if key in kept else bytes(row))
            has_room = self._bytes[rank] + len(row) <= self._most_bytes and self._count < _MOST_ROWS
            if key and key not in kept and has_room:
                kept[key] = len(kept)
                self._bytes[rank] += len(row)
                self._count += 1
                packed.to_keep.append(at)
        return packed


class Cache:
    """The rows that one worker has cached."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def unpack(self, given: Any) -> Any:
        if not isinstance(given, Packed):
            return given
        self._kept += [given.rows[at] for at in given.to_keep]
        rows = [self._kept[each] if isinstance(each, int) else each for each in given.rows]
        if given.dtype.hasobject:
            return np.array(rows, object)
        return np.frombuffer(b"".join(rows), given.dtype).reshape(given.shape)


def _rows(array: Any) -> Sequence[Any]:
    """The array's rows as buffers of bytes, or no rows if they are too short to be worth caching."""
    if array.dtype.hasobject:
        rows: Any = list(array) if array.ndim == 1 else []
    else:
        rows = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) if array.size else []
    return rows if len(rows) and len(rows[0]) >= _LEAST_ROW_BYTES else []


def _checksum(row: Any) -> int:
    """A checksum of the middle of a row, to spot repeats cheaply. A collision only costs time."""
    middle = len(row) // 2
    return zlib.crc32(row[max(0, middle - 512) : middle + 512]) | len(row) << 32
