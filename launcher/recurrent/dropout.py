"""Dropout whose gradient stays on the device of its forward pass."""

from typing import Any

import tensorflow as tf

from launcher.recurrent.placement import Device, Tensor, placed


def checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, but it is {rate}")
    return rate


def kept(shape: Any, rate: float, training: Any, dtype: Any, seed: int | None, place: int) -> Tensor:
    """A dropout mask with a mean of 1, or None if it would be all ones. Each `place` has its own seed."""
    if not rate or not (tf.is_tensor(training) or training):
        return None
    seed = None if seed is None else seed + place
    dropped = rate * tf.cast(training, dtype)
    return tf.cast(tf.random.uniform(shape, dtype=dtype, seed=seed) >= dropped, dtype) / (1 - dropped)


def scaled(device: Device, x: Tensor, factors: Tensor) -> Tensor:
    return placed(device, lambda x: tf.ensure_shape(x * factors, x.shape), x)
