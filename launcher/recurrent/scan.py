"""A cell over a chunk of time, compiled by XLA. Sequences are [time, batch, features]."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.recurrent.cells import Cell, Tensors
from launcher.recurrent.placement import Tensor, compiled
from launcher.recurrent.products import LoopMatrix, for_each_step, weight_gradient


class Scans:
    """A cell's compiled loops. A masked step keeps the state, and outputs zero, or with `holds` its h."""

    def __init__(self, cell: Cell, reverse: bool, holds: bool) -> None:
        self._cell, self.reverse, self._holds = cell, reverse, holds
        self._compiled_recurrence = compiled(self._recurrence)
        self.forward_as_one_op = compiled(self.forward)
        self.backward = compiled(self._backward)

    def forward(self, x: Tensor, mask: Tensor, state: Tensors, weights: Tensors) -> Any:
        """The outputs, the last state, and a history for `backward`: earlier states, then what was saved."""
        projected = for_each_step(_masked(mask, x), weights[0])
        return self._compiled_recurrence(projected, mask, state, weights[1], weights[2:])

    def _recurrence(
        self, projected: Tensor, mask: Tensor, state: Tensors, bias: Tensor, recurrent: Tensors
    ) -> Any:

        def step(at: Tensor, before: Tensors) -> tuple[Tensors, Tensors]:
            after, saved = self._cell.step(tf.gather(projected, at) + bias, before, recurrent)
            return _chosen(mask, at, after, before), [*before, saved]

        last, history = _loop(step, state, tf.shape(projected)[0], self.reverse)
        hs = [last[0][None], history[0][:-1]] if self.reverse else [history[0][1:], last[0][None]]
        outputs = _masked(None if self._holds else mask, tf.concat(hs, 0))
        return tf.ensure_shape(outputs, [*projected.shape[:2], recurrent[0].values.shape[0]]), last, history

    def _backward(
        self, d_outputs: Tensor, mask: Tensor, d_last: Tensors, history: Tensors, matrix: LoopMatrix
    ) -> Any:
        """The gradients of the first state and of the projected inputs."""
        d_outputs = _masked(None if self._holds else mask, d_outputs)
        factors = self._cell.factors(history[:-1], history[-1])

        def step(at: Tensor, d_state: Tensors) -> tuple[Tensors, Tensors]:
            d_after = [d_state[0] + tf.gather(d_outputs, at), *d_state[1:]]
            d_before, d_projected = self._cell.step_back(
                d_after, [tf.gather(each, at) for each in factors], matrix
            )
            return _chosen(mask, at, d_before, d_after), [d_projected]

        d_first, (d_projected,) = _loop(step, d_last, tf.shape(d_outputs)[0], not self.reverse)
        return d_first, _masked(mask, d_projected)

    def weight_gradients(self, x: Tensor, mask: Tensor, history: Tensors, d_projected: Tensor) -> Tensors:
        x, h, saved, d_rows = (
            tf.reshape(each, [-1, each.shape[-1]])
            for each in (_masked(mask, x), history[0], history[-1], d_projected)
        )
        d_kernel, d_bias = weight_gradient(x, d_rows), tf.raw_ops.BiasAddGrad(out_backprop=d_rows)
        return [d_kernel, d_bias, *self._cell.recurrent_gradients(h, saved, d_rows)]


@functools.cache
def scans(cell: Cell, reverse: bool, holds: bool) -> Scans:
    """A cell's loops, cached so that layers and chunks of one shape are compiled once."""
    return Scans(cell, reverse, holds)


def input_gradient(d_projected: Tensor, kernel: Tensor) -> Tensor:
    """The inputs' gradient. It is apart from `backward`, so it is computed only where it is needed."""
    return for_each_step(d_projected, kernel, transpose_b=True)


def _loop(
    step: Callable[[Tensor, Tensors], tuple[Tensors, Tensors]], state: Tensors, count: Tensor, reverse: bool
) -> Any:
    """The last state, and what the steps emit, stacked in the order of time."""
    emitted = step(tf.constant(0), state)[1]  # For its shapes alone.
    arrays = [tf.TensorArray(each.dtype, count, element_shape=each.shape) for each in emitted]

    def body(done: Tensor, before: Tensors, arrays: list[Any]) -> Any:
        at = count - 1 - done if reverse else done
        after, values = step(at, before)
        after = [tf.ensure_shape(new, old.shape) for new, old in zip(after, before, strict=True)]
        return done + 1, after, [array.write(at, value) for array, value in zip(arrays, values, strict=True)]

    _, last, arrays = tf.while_loop(lambda done, *_: done < count, body, (0, list(state), arrays))
    return last, [array.stack() for array in arrays]


def _masked(mask: Tensor, x: Tensor) -> Tensor:
    return x if mask is None else tf.where(mask[..., None], x, tf.zeros([], x.dtype))


def _chosen(mask: Tensor, at: Tensor, new: Tensors, old: Tensors) -> Tensors:
    if mask is None:
        return new
    return [tf.where(tf.gather(mask, at)[:, None], one, other) for one, other in zip(new, old, strict=True)]
