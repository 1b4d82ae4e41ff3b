"""Python values as bytes, with no copy of the arrays in them. Only the run's own processes exchange these."""

import pickle
from typing import Any

import numpy as np

_ALIGNMENT = 64


def encode(value: object) -> list[memoryview]:
    """The value as buffers to be concatenated. Their total length is a multiple of 64."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, 5, buffer_callback=buffers.append)
    parts = [memoryview(head), *(each.raw() for each in buffers)]
    index = np.array([len(parts), *map(len, parts)], np.int64).data.cast("B")
    pieces = (each for part in (index, *parts) for each in (part, memoryview(bytes(-len(part) % _ALIGNMENT))))
    return list(filter(len, pieces))


def joined(pieces: list[memoryview], length: int) -> Any:
    """The pieces as one array of `length` bytes, padded with zeros."""
    data, at = np.zeros(length, np.uint8), 0
    for piece in pieces:
        data.data[at : at + len(piece)] = piece
        at += len(piece)
    return data


def decode(data: Any) -> Any:
    """The value at the start of an array of bytes. The value's own arrays are views of `data`."""
    count = int(data[:8].view(np.int64)[0])
    parts, at = [], 8 * (count + 1)
    for length in data[8:at].view(np.int64).tolist():
        at += -at % _ALIGNMENT
        parts.append(data[at : at + length])
        at += length
    return pickle.loads(parts[0], buffers=parts[1:])
