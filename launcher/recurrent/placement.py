"""Keeping gradients on the device of their forward pass.

TensorFlow puts a gradient's ops wherever the gradient is asked for, so by default all of a model's
activations would travel to one task.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from launcher.recurrent import exporting

Tensor = Any
Device = str | None


def on(device: Device) -> Any:
    """A device scope. With no device, the caller's scope stands, which tf.device(None) would clear."""
    if not device:
        return contextlib.nullcontext()
    exporting.leave_out(device)
    return tf.device(device)


def round_robin(devices: Device | Sequence[Device], count: int) -> list[Device]:
    places = [devices] if isinstance(devices, str | None) else list(devices) or [None]
    return [places[number % len(places)] for number in range(count)]


@contextlib.contextmanager
def beside(tensor: Tensor) -> Iterator[None]:
    """A scope on the tensor's device, with no colocation: under each one a function is compiled anew."""
    with tf.compat.v1.get_default_graph().colocate_with(None, ignore_existing=True), on(tensor.device):
        yield


def placed(device: Device, function: Callable[..., Any], *tensors: Tensor) -> Any:
    """`function(*tensors)` and its gradient, both on `device`. Pass it every float tensor that it uses."""

    def call(*arguments: Tensor) -> tuple[Any, Callable[..., list[Tensor]]]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(arguments)
            result = function(*arguments)

        def gradient(*upstream: Tensor) -> list[Tensor]:
            with on(device):
                found = tape.gradient(tf.nest.flatten(result), list(arguments), list(upstream))
                return [None if each is None else tf.convert_to_tensor(each) for each in found]

        return result, gradient

    with on(device):
        return tf.custom_gradient(call)(*map(tf.convert_to_tensor, tensors))


def fan_out(tensor: Tensor, count: int) -> list[Tensor]:
    """A copy for each of `count` uses, so that their gradients are added up on the current device."""

    def call(tensor: Tensor) -> tuple[list[Tensor], Callable[..., Tensor]]:
        def gradient(*upstream: Tensor) -> Tensor:
            with beside(copy):
                return tf.add_n(upstream)

        copy = tf.identity(tensor)
        return [tf.identity(copy) for _ in range(count)], gradient

    return [tensor] if count == 1 else list(tf.custom_gradient(call)(tensor))


def unwatched(tensors: Any) -> Any:
    """Stops gradients, for compiled code with a custom gradient, which a tape would also record."""
    return tf.nest.map_structure(lambda each: None if each is None else tf.stop_gradient(each), tensors)


def compiled(function: Callable[..., Any], signature: Any = None) -> Callable[..., Any]:
    """Compiles with XLA. Eager code can run that on another task only from within a plain tf.function."""
    inner = tf.function(function, signature, autograph=False, jit_compile=True)
    outer = tf.function(lambda *arguments: inner(*arguments), signature, autograph=False)
    return lambda *arguments: (outer if tf.executing_eagerly() else inner)(*arguments)


def variable(device: Device, name: str, value: Callable[[], Tensor], trainable: bool = True) -> Tensor:
    with on(device):
        return tf.Variable(value, trainable=trainable, name=name)


class Uniform:
    """Initial values that a seed fixes, in a graph and in eager code alike."""

    def __init__(self, seed: int | None, dtype: Any) -> None:
        self._seeds, self._dtype = random.Random(seed), dtype

    def __call__(self, shape: list[int], limit: float, centre: Any = 0) -> Callable[[], Tensor]:
        seed = [self._seeds.getrandbits(31), 0]
        return lambda: tf.random.stateless_uniform(shape, seed, -limit, limit, self._dtype) + centre
