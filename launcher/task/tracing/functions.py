"""Timing each outermost call of a `tf.function`: the steps of eager and strategy programs.

Needs the class `polymorphic_function.Function`.
"""

import threading
from typing import Any

from launcher.task.hooks import Function, around
from launcher.task.tracing.steps import Recorder, Timed


class _Nesting(threading.local):
    step: Timed | None = None  # It holds the calls that this thread makes meanwhile.


nesting = _Nesting()


def install(recorder: Recorder) -> None:
    import tensorflow as tf
    from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as TfFunction

    is_eager = tf.executing_eagerly

    @around(TfFunction, "__call__")
    def call(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_eager():
            return original(function, *args, **kwargs)
        if nesting.step:
            nesting.step.function = nesting.step.function or function
            return original(function, *args, **kwargs)
        name = getattr(function, "_name", "function")
        return timed(recorder, function, name, original, function, *args, **kwargs)


def timed(recorder: Recorder, function: Any, name: str, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    nesting.step = step = Timed(recorder, recorder.step("function", f"{name}()"), function=function)
    try:
        with step:
            return call(*args, **kwargs)
    finally:
        nesting.step = None
