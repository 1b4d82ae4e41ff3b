"""Helpers for a batch of any structure: its number of rows, joining several, and comparing two."""

import functools
import math
import zlib
from typing import Any

import tensorflow as tf

_WORTH_AN_OP = 4096  # elements; TensorFlow hashes faster than zlib, but takes longer to call


def as_tensors(batch: Any) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, tf.Tensor):
            return value
        if isinstance(value, tf.distribute.DistributedValues):
            value = value.values[0]
        if value is None or isinstance(value, tf.experimental.Optional):  # Keras's stand-in for None
            return None
        return value if tf.is_tensor(value) else tf.convert_to_tensor(value)

    return tf.nest.map_structure(convert, batch)


def fixed_rows(batch: Any) -> int | None:
    """The batch's number of rows. None if its tensors disagree, or if a graph leaves it open."""
    counts = {
        each.shape[0] if each.shape.rank else None for each in tf.nest.flatten(batch) if each is not None
    }
    return counts.pop() if len(counts) == 1 else None


def are_arrays(data: Any) -> bool:
    """Whether Keras's `x` is arrays or tensors, and not a dataset or a generator."""
    return all(hasattr(each, "shape") for each in tf.nest.flatten(data))


def joined(parts: list[Any]) -> Any:
    """Concatenates batches or outputs that have one structure."""

    def concat(*values: Any) -> Any:
        if values[0] is None:
            return None
        if isinstance(values[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(values), expand_nonconcat_dims=True)
        return tf.concat(values, 0) if values[0].shape.rank else tf.stack(values)

    return tf.nest.map_structure(concat, *parts) if parts[1:] else parts[0]


def fingerprint(values: Any) -> int:
    """A 32-bit checksum of the shapes and the contents."""
    checksum = 0
    for tensor in tensors(values):
        shape = tensor.shape.as_list()
        if tensor.dtype == tf.string or math.prod(shape) >= _WORTH_AN_OP:
            tensor = tf.raw_ops.Fingerprint(data=tensor if shape else tensor[None], method=_method())
        checksum = zlib.crc32(str(shape).encode() + tensor.numpy().tobytes(), checksum)
    return checksum


def tensors(values: Any) -> list[Any]:
    """The flat tensors of a structure, with ragged and sparse ones split into their parts."""
    return [each for each in tf.nest.flatten(values, expand_composites=True) if each is not None]


@functools.cache
def _method() -> Any:
    return tf.constant("farmhash64")
