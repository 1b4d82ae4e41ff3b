"""The update of a large variable as one XLA kernel.

Keras 3 writes an update as a dozen ops, each a pass over memory. Every worker does all of it, however few
its rows, so it would be a third of an MLP's step. The result is the same within rounding.
"""

import inspect
import threading
import weakref
from typing import Any

import tensorflow as tf

from launcher.internals import hooks
from launcher.internals.hooks import Function
from launcher.internals.keras3 import KerasAdapter

_LEAST_ELEMENTS = 1 << 15  # Compiling takes about 50 ms for each variable.
_left_to_keras: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_choices(adapter: KerasAdapter) -> None:
    """Notes which models leave `jit_compile` at "auto", since on a CPU Keras turns that into False."""
    if adapter.is_legacy:
        return
    # Keras loads a model uncompiled if its class has another `compile` than the base class that defines it.
    owner = next(each for each in adapter.keras.Model.__mro__ if "compile" in vars(each))
    signature = inspect.signature(owner.compile)

    @hooks.around(owner, "compile")
    def compile_model(original: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if signature.bind(model, *args, **kwargs).arguments.get("jit_compile", "auto") == "auto":
            _left_to_keras.add(model)

    @hooks.around(adapter.keras.layers.Layer, "__setattr__")
    def assign(original: Function, layer: Any, name: str, value: Any) -> None:
        """Notes `model.jit_compile = False`. Keras skips the setter when the value is unchanged."""
        if name == "jit_compile":
            _left_to_keras.discard(layer)
        original(layer, name, value)


def is_allowed(model: Any) -> bool:
    return bool(model.jit_compile) or model in _left_to_keras


def install(adapter: KerasAdapter) -> None:
    """Fuses the updates that this thread traces. Call it inside `hooks.temporary()`."""
    if adapter.is_legacy or not tf.test.is_built_with_xla():
        return
    thread = threading.get_ident()

    def update_step(original: Function, optimizer: Any, gradient: Any, variable: Any, rate: Any) -> Any:
        is_large = isinstance(gradient, tf.Tensor) and variable.shape.num_elements() >= _LEAST_ELEMENTS
        if not (is_large and threading.get_ident() == thread and tf.inside_function()):
            return original(optimizer, gradient, variable, rate)

        def update(gradient: Any, rate: Any) -> None:
            original(optimizer, gradient, variable, rate)

        return tf.function(update, jit_compile=True, autograph=False)(gradient, tf.convert_to_tensor(rate))

    for owner in hooks.overriders(adapter.optimizers, "update_step"):
        if adapter.is_own(owner.update_step):  # type: ignore[attr-defined]
            hooks.around(owner, "update_step")(update_step)
