"""Keras 3 variables on a device, with their optimisers' state and arithmetic beside them.

Needs `Variable._deferred_initialize`, and the optimisers' `_backend_update_step`.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from launcher.recurrent.placement import Device, on


class _Placed(keras.Variable):  # type: ignore[misc]
    home: Device = None

    def _deferred_initialize(self) -> None:
        """A layer that is built while shapes are inferred gets its values later."""
        with tf.init_scope(), on(self.home):
            super()._deferred_initialize()


def make(device: Device, initializer: Any, shape: Any, dtype: str, trainable: bool, name: str) -> Any:
    with tf.init_scope(), on(device):
        variable = _Placed(initializer, shape=shape, dtype=dtype, trainable=trainable, name=name)
    variable.home = device
    if device:
        _keep_updates_at_home()
    return variable


@functools.cache
def _keep_updates_at_home() -> None:
    """Keras would make an optimiser's state, and compute each update, in the script's own process."""
    optimizers = keras.optimizers.Optimizer
    add, update = optimizers.add_variable_from_reference, optimizers._backend_update_step

    @functools.wraps(add)
    def add_at_home(optimizer: Any, reference_variable: Any, *rest: Any, **more: Any) -> Any:
        if not (device := getattr(reference_variable, "home", None)):
            return add(optimizer, reference_variable, *rest, **more)
        with tf.init_scope(), on(device):
            return add(optimizer, reference_variable, *rest, **more)

    def update_at_home(optimizer: Any, gradients: Any, variables: Any, *rest: Any, **more: Any) -> None:
        groups: dict[Device, list[tuple[Any, Any]]] = {}
        for pair in zip(gradients, variables, strict=True):
            groups.setdefault(getattr(pair[1], "home", None), []).append(pair)
        for device, pairs in groups.items():
            with on(device):
                update(optimizer, *map(list, zip(*pairs, strict=True)), *rest, **more)

    optimizers.add_variable_from_reference, optimizers._backend_update_step = add_at_home, update_at_home
