"""Cutting a sequence into a fixed number of chunks of time, whatever its length."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.recurrent.cells import Tensors
from launcher.recurrent.placement import Tensor

MOST_BY_DEFAULT = 8
# Below this, a step's arithmetic takes less time than sending its output to another task.
_WORTH_PIPELINING = 200_000  # batch * units²
_LEAST_ROWS = 512  # time * batch in a chunk; smaller matmuls are inefficient
_USUAL_BATCH = 32

# Given a stack and its input: a context for that call, whose value is the number of chunks, or None.
Chooser = Callable[[Any, Tensor], contextlib.AbstractContextManager[int | None]]
_chooser: Chooser | None = None


def set_chooser(chooser: Chooser) -> None:
    """Lets whoever places a model overrule the `chunks` of its stacks."""
    global _chooser
    _chooser = chooser


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def chosen(stack: Any, x: Tensor) -> contextlib.AbstractContextManager[int | None]:
    return _chooser(stack, x) if _chooser else contextlib.nullcontext()


def default_count(steps: int | None, batch: int | None, units: int) -> int:
    batch = batch or _USUAL_BATCH
    if batch * units**2 < _WORTH_PIPELINING:
        return 1
    return MOST_BY_DEFAULT if steps is None else max(1, min(MOST_BY_DEFAULT, steps * batch // _LEAST_ROWS))


class Chunking:
    """Splits and joins sequences. An unknown length is padded, since a compiled loop cannot be empty."""

    def __init__(self, steps: int | Tensor, count: int) -> None:
        self._steps = steps
        self.count = min(count, steps) if isinstance(steps, int) else count
        self.pads = not isinstance(steps, int) and count > 1

    def split(self, sequence: Tensor) -> Tensors:
        if self.count == 1:
            return [sequence]
        if not self.pads:
            return list(tf.split(sequence, [(self._steps + at) // self.count for at in range(self.count)]))
        padding = [[0, -self._steps % self.count], *[[0, 0]] * (sequence.shape.rank - 1)]
        padded = tf.ensure_shape(tf.pad(sequence, padding), [None, *sequence.shape[1:]])
        return list(tf.split(padded, self.count))

    def join(self, chunks: Tensors) -> Tensor:
        whole = tf.concat(list(chunks), 0)
        return whole[: self._steps] if self.pads else whole
