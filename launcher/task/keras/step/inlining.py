"""A `tf.function` that the step calls becomes part of it.

As a graph of its own, it would hide its gradients and metrics from the step, or keep this step's
all-reduces for later callers. Needs the class `polymorphic_function.Function`.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as TfFunction

from launcher.task.hooks import Function
from launcher.task.keras.step.shared import SharedStep

_LIBRARIES = ("tensorflow.", "keras.", "tf_keras.", "launcher.")
_STEPS = ("train_step", "test_step")


def install(step: SharedStep) -> None:
    autograph = tf.__internal__.autograph

    @step.around(TfFunction, "__call__")
    def call(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        body = function.python_function
        is_kernel = function._jit_compile or function.input_signature is not None
        is_library = str(getattr(body, "__module__", "")).startswith(_LIBRARIES)
        if is_library or (is_kernel and getattr(body, "__name__", "") not in _STEPS):
            with step.aside():
                return original(function, *args, **kwargs)
        if step.graph and function._autograph:
            enabled = type(autograph.control_status_ctx())(
                type(autograph.control_status_ctx().status).ENABLED
            )
            body = autograph.tf_convert(body, enabled)
        return body(*args, **kwargs)
