"""Keras 3 variables on a device, with their optimisers' state and arithmetic beside them."""

import functools
from typing import Any

import keras
import tensorflow as tf

from launcher.internals import hooks, table
from launcher.internals.hooks import Function
from launcher.recurrent.placement import Device, on


class _Placed(keras.Variable):  # type: ignore[misc]
    home: Device = None


@hooks.around(_Placed, table.DEFERRED_INITIALIZE.attribute)
def _initialize_at_home(original: Function, variable: _Placed) -> None:
    """Initialises on the variable's device. A layer built during shape inference gets its values late."""
    with tf.init_scope(), on(variable.home):
        original(variable)


def make(device: Device, initializer: Any, shape: Any, dtype: str, trainable: bool, name: str) -> Any:
    with tf.init_scope(), on(device):
        variable = _Placed(initializer, shape=shape, dtype=dtype, trainable=trainable, name=name)
    variable.home = device
    if device:
        _keep_updates_at_home()
    return variable


@functools.cache
def _keep_updates_at_home() -> None:
    table.PLACED_LAYERS.install(_install_hooks)


def _install_hooks() -> None:
    """Moves an optimiser's state and updates from the script's process to each variable's device."""

    @hooks.around(keras.optimizers.Optimizer, "add_variable_from_reference")
    def add_at_home(add: Function, optimizer: Any, reference_variable: Any, *rest: Any, **more: Any) -> Any:
        if not (device := getattr(reference_variable, "home", None)):
            return add(optimizer, reference_variable, *rest, **more)
        with tf.init_scope(), on(device):
            return add(optimizer, reference_variable, *rest, **more)

    @table.UPDATE_VARIABLES.around
    def update_at_home(
        update: Function, optimizer: Any, gradients: Any, variables: Any, *rest: Any, **more: Any
    ) -> None:
        groups: dict[Device, list[tuple[Any, Any]]] = {}
        for pair in zip(gradients, variables, strict=True):
            groups.setdefault(getattr(pair[1], "home", None), []).append(pair)
        for device, pairs in groups.items():
            with on(device):
                update(optimizer, *map(list, zip(*pairs, strict=True)), *rest, **more)
