"""A leaky integrator whose state carries over from call to call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.recurrent import tracking
from launcher.recurrent.placement import Device, Tensor, Uniform, on, placed, unwatched, variable


class LeakyState(tf.Module):  # type: ignore[misc]
    """state[i] = decay * state[i - 1] + (1 - decay) * (x[i] @ kernel + bias);  outputs[i] = relu(state[i])

    `decay` is one number, or one for each unit. The last row is kept in the variable `state`, and is
    state[-1] of the next call. Gradients reach `x`, `kernel` and `bias`, and stop at the kept row.
    """

    def __init__(
        self,
        input_size: int,
        units: int,
        device: Device = None,
        *,
        decay: Any = 0.9,
        dtype: Any = tf.float32,
        seed: int | None = None,
        name: str = "leaky",
    ) -> None:
        super().__init__(name)
        self._device, self._decay = device, np.broadcast_to(np.asarray(decay, float), [units])
        uniform = Uniform(seed, dtype)
        with self.name_scope:
            self.kernel = variable(
                device, "kernel", uniform([input_size, units], (6 / (input_size + units)) ** 0.5)
            )
            self.bias = variable(device, "bias", lambda: tf.zeros([units], dtype))
            self.state = variable(device, "state", lambda: tf.zeros([units], dtype), trainable=False)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, input_size] to [rows, units]. Each Session run that needs the result moves the state on."""
        tracking.refuse_if_unseen(self)
        with on(self._device), self.name_scope:
            x = tf.ensure_shape(tf.convert_to_tensor(x, self.kernel.dtype), [None, self.kernel.shape[0]])
            decay = tf.constant(self._decay, x.dtype)

            def states(x: Tensor, kernel: Tensor, bias: Tensor, kept: Tensor) -> Tensor:
                return _integrate(tf.concat([kept[None], (1 - decay) * (x @ kernel + bias)], 0), decay)

            rows = placed(self._device, states, x, self.kernel, self.bias, tf.stop_gradient(self.state))
            with tf.control_dependencies([self.state.assign(rows[-1])]):
                return placed(self._device, lambda rows: tf.nn.relu(rows[1:]), rows)

    def reset(self) -> Tensor:
        """Sets the state to zero. In a Session, run the result."""
        with on(self._device):
            return self.state.assign(tf.zeros(self.state.shape, self.state.dtype))


def _integrate(rows: Tensor, decay: Tensor) -> Tensor:
    def call(rows: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        # The gradient is the same recurrence, from the last row back.
        return _scan(unwatched(rows), decay), lambda upstream: _scan(
            tf.convert_to_tensor(upstream)[::-1], decay
        )[::-1]

    return tf.custom_gradient(call)(rows)


@functools.partial(tf.function, autograph=False, reduce_retracing=True)
def _scan(rows: Tensor, decay: Tensor) -> Tensor:
    """out[i] = decay * out[i - 1] + rows[i]. Each pass doubles how far back every row has gathered."""

    def double(reach: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        gathered = tf.concat(
            [out[:reach], out[reach:] + decay ** tf.cast(reach, decay.dtype) * out[:-reach]], 0
        )
        return 2 * reach, tf.ensure_shape(gathered, rows.shape)

    return tf.while_loop(lambda reach, _: reach < tf.shape(rows)[0], double, (1, rows))[1]
