"""One time step of each cell, forward and backward.

`projected` is x @ kernel + bias, made for many steps at once. A backward step returns the gradient of
`projected`, from which each weight's gradient is one matmul over a whole chunk. TensorFlow's own
block kernels are not used: BlockLSTMV2 has wrong gradients, and neither has masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tensorflow as tf

from launcher.recurrent.placement import Tensor
from launcher.recurrent.products import LoopMatrix, weight_gradient

Tensors = Sequence[Tensor]


class Cell(Protocol):
    states: int  # h comes first

    @property
    def hard_slope(self) -> float | None: ...

    def __hash__(self) -> int: ...

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        """The next state, and what is saved for the backward pass. `recurrent` begins with a LoopMatrix."""

    def factors(self, before: Tensors, saved: Tensor) -> Tensors:
        """What `step_back` needs, for all steps at once. The less is left to the loop, the faster it is."""

    def step_back(self, d_state: Tensors, factors: Tensors, matrix: LoopMatrix) -> tuple[Tensors, Tensor]:
        """The gradients of the state before and of `projected`."""

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        """The gradients of `recurrent`, from a row for each step and sequence."""


@dataclass(frozen=True)
class _Gated:
    hard_slope: float | None = None  # With one, sig(x) stands for clip(slope * x + 0.5, 0, 1).

    def _gate(self, x: Tensor) -> Tensor:
        return tf.clip_by_value(self.hard_slope * x + 0.5, 0, 1) if self.hard_slope else tf.sigmoid(x)

    def _slope(self, gate: Tensor) -> Tensor:
        if self.hard_slope:
            return self.hard_slope * tf.cast((gate > 0) & (gate < 1), gate.dtype)
        return gate * (1 - gate)

    def _blend_gradients(self, dh: Tensor, h: Tensor, z: Tensor, n: Tensor) -> Tensors:
        """The gradients of a GRU's z h + (1 - z) n, before z's sigmoid and n's tanh."""
        return dh * (h - n) * self._slope(z), dh * (1 - z) * (1 - n * n)


class LSTMCell(_Gated):
    """i, f, g, o = split(projected + h @ U);  c' = sig(f) c + sig(i) tanh(g);  h' = sig(o) tanh(c')"""

    states = 2

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        h, c = state
        gates = self._activated(projected + recurrent[0].forward(h))
        i, f, g, o = tf.split(gates, 4, 1)
        c = f * c + i * g
        return (o * tf.tanh(c), c), gates

    def _activated(self, sums: Tensor) -> Tensor:
        is_candidate = np.arange(sums.shape[1]) // (sums.shape[1] // 4) == 2
        if self.hard_slope:
            return tf.where(is_candidate, tf.tanh(sums), self._gate(sums))
        # sig(x) = tanh(x / 2) / 2 + 1 / 2, so one pass activates all four gates.
        scale = tf.constant(np.where(is_candidate, 1, 0.5), sums.dtype)
        return tf.tanh(sums * scale) * scale + (1 - scale)

    def factors(self, before: Tensors, saved: Tensor) -> Tensors:
        c, (i, f, g, o) = before[1], tf.split(saved, 4, -1)
        squashed = tf.tanh(f * c + i * g)
        slopes = [g * self._slope(i), c * self._slope(f), i * (1 - g * g), squashed * self._slope(o)]
        return *slopes, o * (1 - squashed * squashed), f

    def step_back(self, d_state: Tensors, factors: Tensors, matrix: LoopMatrix) -> tuple[Tensors, Tensor]:
        (dh, dc), (by_i, by_f, by_g, by_o, through_output, f) = d_state, factors
        dc += dh * through_output
        d_projected = tf.concat([dc * by_i, dc * by_f, dc * by_g, dh * by_o], 1)
        return (matrix.backward(d_projected), dc * f), d_projected

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        return [weight_gradient(h, d_projected)]


class GRUResetAfter(_Gated):
    """z, r, n = split(projected);  hz, hr, hn = split(h @ U + b);  z, r = sig(z + hz), sig(r + hr)

    h' = z h + (1 - z) tanh(n + r hn)
    """

    states = 1

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        (h,) = state
        z, r, n = tf.split(projected, 3, 1)
        hz, hr, hn = tf.split(recurrent[0].forward(h) + recurrent[1], 3, 1)
        z, r = self._gate(z + hz), self._gate(r + hr)
        n = tf.tanh(n + r * hn)
        return (z * h + (1 - z) * n,), tf.concat([z, r, n, hn], 1)

    def factors(self, before: Tensors, saved: Tensor) -> Tensors:
        return before[0], saved

    def step_back(self, d_state: Tensors, factors: Tensors, matrix: LoopMatrix) -> tuple[Tensors, Tensor]:
        (dh,), (z, r, n, hn) = d_state, tf.split(factors[1], 4, 1)
        dz, dn = self._blend_gradients(dh, factors[0], z, n)
        dr = dn * hn * self._slope(r)
        return (dh * z + matrix.backward(tf.concat([dz, dr, dn * r], 1)),), tf.concat([dz, dr, dn], 1)

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        dz, dr, dn = tf.split(d_projected, 3, 1)
        d_recurrent = tf.concat([dz, dr, dn * tf.split(saved, 4, 1)[1]], 1)
        return [weight_gradient(h, d_recurrent), tf.reduce_sum(d_recurrent, 0)]


class GRUResetBefore(_Gated):
    """z, r, n = split(projected);  z, r = sig(z + h @ Uz), sig(r + h @ Ur)

    h' = z h + (1 - z) tanh(n + (r h) @ Un)
    """

    states = 1

    def step(self, projected: Tensor, state: Tensors, recurrent: Tensors) -> tuple[Tensors, Tensor]:
        (h,), (matrix,) = state, recurrent
        gates, candidate = _gru_columns(h)
        z, r = tf.split(self._gate(projected[:, gates] + matrix.forward(h, gates)), 2, 1)
        n = tf.tanh(projected[:, candidate] + matrix.forward(r * h, candidate))
        return (z * h + (1 - z) * n,), tf.concat([z, r, n], 1)

    def factors(self, before: Tensors, saved: Tensor) -> Tensors:
        return before[0], saved

    def step_back(self, d_state: Tensors, factors: Tensors, matrix: LoopMatrix) -> tuple[Tensors, Tensor]:
        (dh,), (h, saved) = d_state, factors
        gates, candidate = _gru_columns(h)
        z, r, n = tf.split(saved, 3, 1)
        dz, dn = self._blend_gradients(dh, h, z, n)
        d_reset = matrix.backward(dn, candidate)
        d_gates = tf.concat([dz, d_reset * h * self._slope(r)], 1)
        return (dh * z + d_reset * r + matrix.backward(d_gates, gates),), tf.concat([d_gates, dn], 1)

    def recurrent_gradients(self, h: Tensor, saved: Tensor, d_projected: Tensor) -> Tensors:
        r = tf.split(saved, 3, 1)[1]
        gates, candidate = _gru_columns(h)
        parts = (h, d_projected[:, gates]), (r * h, d_projected[:, candidate])
        return [tf.concat([weight_gradient(rows, d_rows) for rows, d_rows in parts], 1)]


def of(kind: str, reset_after: bool, hard_slope: float | None = None) -> Cell:
    cell = LSTMCell if kind == "lstm" else GRUResetAfter if reset_after else GRUResetBefore
    return cell(hard_slope)


def _gru_columns(h: Tensor) -> tuple[slice, slice]:
    """The columns of z and r, and the columns of n."""
    edge = 2 * h.shape[1]
    return slice(edge), slice(edge, None)
