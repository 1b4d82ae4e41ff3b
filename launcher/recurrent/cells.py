"""One time step of each cell, forward and backward.

`projected` is x @ kernel + bias, made for many steps at once. A backward step returns the gradient of
`projected`, from which each weight's gradient is one matmul over the whole sequence. TensorFlow's own
block kernels are not used: BlockLSTMV2 has wrong gradients, and both are slower than this.
"""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from launcher.recurrent.placement import Tensor

Tensors = Sequence[Tensor]


class Cell(Protocol):
    gates: int
    states: int  # h comes first

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        """The next state, and what the backward step needs."""

    def step_back(self, d_state: Tensors, before: Tensors, saved: Tensor, transposed: Tensor) -> tuple[Tensors, Tensor]:
        """The gradients of the state before and of `projected`."""

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        """Those of `recurrent`, from a row for each step and sequence."""


class LSTMCell:
    """i, f, g, o = split(projected + h @ U);  c' = sig(f) c + sig(i) tanh(g);  h' = sig(o) tanh(c')"""

    gates, states = 4, 2

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        h, c = state
        gates = projected + h @ recurrent[0]
        i, f, g, o = self._activated(gates)
        c = f * c + i * g
        return (o * tf.tanh(c), c), gates

    def step_back(self, d_state: Tensors, before: Tensors, saved: Tensor, transposed: Tensor) -> tuple[Tensors, Tensor]:
        (dh, dc), c = d_state, before[1]
        i, f, g, o = self._activated(saved)
        squashed = tf.tanh(f * c + i * g)
        dc += dh * o * (1 - squashed * squashed)
        d_gates = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
        d_projected = tf.concat(d_gates, 1)
        return (d_projected @ transposed, dc * f), d_projected

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        return [tf.matmul(h, d_projected, transpose_a=True)]

    def _activated(self, gates: Tensor) -> Tensors:
        i, f, g, o = tf.split(gates, 4, 1)
        return _sigmoid(i), _sigmoid(f), tf.tanh(g), _sigmoid(o)


class GRUResetAfter:
    """z, r, n = split(projected);  hz, hr, hn = split(h @ U + b);  z, r = sig(z + hz), sig(r + hr)

    h' = z h + (1 - z) tanh(n + r hn)
    """

    gates, states = 3, 1

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        (h,) = state
        (z, r, n), (hz, hr, hn) = tf.split(projected, 3, 1), tf.split(h @ recurrent[0] + recurrent[1], 3, 1)
        z, r = _sigmoid(z + hz), _sigmoid(r + hr)
        n = tf.tanh(n + r * hn)
        return (z * h + (1 - z) * n,), tf.concat([z, r, n, hn], 1)

    def step_back(self, d_state: Tensors, before: Tensors, saved: Tensor, transposed: Tensor) -> tuple[Tensors, Tensor]:
        (dh,), (z, r, n, hn) = d_state, tf.split(saved, 4, 1)
        dz, dn = _blend_gradients(dh, before[0], z, n)
        dr = dn * hn * r * (1 - r)
        return (dh * z + tf.concat([dz, dr, dn * r], 1) @ transposed,), tf.concat([dz, dr, dn], 1)

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        dz, dr, dn = tf.split(d_projected, 3, 1)
        d_recurrent = tf.concat([dz, dr, dn * tf.split(saved, 4, 1)[1]], 1)
        return [tf.matmul(h, d_recurrent, transpose_a=True), tf.reduce_sum(d_recurrent, 0)]


class GRUResetBefore:
    """z, r, n = split(projected);  z, r = sig(z + h @ Uz), sig(r + h @ Ur)

    h' = z h + (1 - z) tanh(n + (r h) @ Un)
    """

    gates, states = 3, 1

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        (h,), edge = state, 2 * recurrent[0].shape[0]
        z, r = tf.split(_sigmoid(projected[:, :edge] + h @ recurrent[0][:, :edge]), 2, 1)
        n = tf.tanh(projected[:, edge:] + (r * h) @ recurrent[0][:, edge:])
        return (z * h + (1 - z) * n,), tf.concat([z, r, n], 1)

    def step_back(self, d_state: Tensors, before: Tensors, saved: Tensor, transposed: Tensor) -> tuple[Tensors, Tensor]:
        (dh,), (h,), (z, r, n), edge = d_state, before, tf.split(saved, 3, 1), 2 * transposed.shape[1]
        dz, dn = _blend_gradients(dh, h, z, n)
        d_reset = dn @ transposed[edge:]
        d_gates = tf.concat([dz, d_reset * h * r * (1 - r)], 1)
        return (dh * z + d_reset * r + d_gates @ transposed[:edge],), tf.concat([d_gates, dn], 1)

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        r, edge = tf.split(saved, 3, 1)[1], 2 * h.shape[1]
        parts = (h, d_projected[:, :edge]), (r * h, d_projected[:, edge:])
        return [tf.concat([tf.matmul(rows, d_rows, transpose_a=True) for rows, d_rows in parts], 1)]


def _blend_gradients(dh: Tensor, h: Tensor, z: Tensor, n: Tensor) -> Tensors:
    """Of z h + (1 - z) n, before z's sigmoid and n's tanh."""
    return dh * (h - n) * z * (1 - z), dh * (1 - z) * (1 - n * n)


def _sigmoid(x: Tensor) -> Tensor:
    return tf.sigmoid(x)
