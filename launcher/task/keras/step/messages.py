"""Summing many tensors over the workers in few messages."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from launcher.task.workers.group import Group

# A message costs about as much as 300 kB more in another, so small tensors travel together. A large one
# goes by itself, uncopied, as soon as the backward pass has made it.
LARGE = 1 << 19  # elements


class Messages:
    def __init__(self, group: Group, label: str, on_sum: Callable[[Any], None]) -> None:
        self._group, self._label, self._on_sum = group, label, on_sum
        self._numbers = itertools.count()
        self._queue: list[tuple[Sequence[Any], Callable[[list[Any]], object]]] = []

    def add(self, tensors: Sequence[Any], deliver: Callable[[list[Any]], object]) -> None:
        """The sums are delivered at the next `send`."""
        self._queue.append((tensors, deliver))

    def send(self) -> None:
        queue, self._queue = self._queue, []
        sums = iter(self.sum([tensor for tensors, _ in queue for tensor in tensors]))
        for tensors, deliver in queue:
            deliver(list(itertools.islice(sums, len(tensors))))

    def sum(self, tensors: Sequence[Any]) -> list[Any]:
        """At once, without what is queued. Neighbours in `tensors` share a message."""
        bundles: dict[Any, list[list[int]]] = defaultdict(lambda: [[]])
        filled: dict[Any, int] = defaultdict(int)
        for index, tensor in enumerate(tensors):
            dtype, size = _wire_type(tensor.dtype), tensor.shape.num_elements() or 0
            if size >= LARGE and not tf.executing_eagerly():
                bundles[tensor.dtype if tensor.dtype == tf.bfloat16 else dtype].insert(0, [index])
                continue
            if filled[dtype] >= LARGE and not tf.executing_eagerly():
                bundles[dtype].append([])
                filled[dtype] = 0
            bundles[dtype][-1].append(index)
            filled[dtype] += size
        sums: dict[int, Any] = {}
        for dtype, lists in bundles.items():
            for indices in filter(None, lists):
                sums |= zip(indices, self._sum_as_one([tensors[at] for at in indices], dtype), strict=True)
        for total in sums.values():
            self._on_sum(total)
        return [sums[index] for index in range(len(tensors))]

    def _sum_as_one(self, tensors: list[Any], dtype: Any) -> list[Any]:
        flat = [tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors]
        total = self._group.sum(tf.concat(flat, 0), f"{self._label} {next(self._numbers)}")
        parts = (
            tf.split(total, tf.stack([tf.size(each) for each in flat]), num=len(flat))
            if flat[1:]
            else [total]
        )
        return [
            tf.cast(tf.reshape(part, tf.shape(tensor)), tensor.dtype)
            for part, tensor in zip(parts, tensors, strict=True)
        ]


def _wire_type(dtype: Any) -> Any:
    if dtype.is_floating:
        return tf.float64 if dtype == tf.float64 else tf.float32
    return tf.int64
