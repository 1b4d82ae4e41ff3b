"""Timing each outermost call of a `tf.function`: the steps of eager and strategy programs."""

import threading
from typing import Any

from launcher.internals import table
from launcher.internals.graphs import function_name
from launcher.internals.hooks import Function
from launcher.task.tracing.pace import local
from launcher.task.tracing.recorder import Recorder
from launcher.task.tracing.steps import Timed


def install(recorder: Recorder) -> None:
    import tensorflow as tf

    is_eager, worker_thread = tf.executing_eagerly, table.WORKER_THREAD.attribute

    @table.CALL_FUNCTION.around
    def call(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if local.pace.call or not is_eager():
            return original(function, *args, **kwargs)
        name, body = function_name(function), function.python_function
        family = getattr(getattr(body, "__wrapped__", body), "__code__", None) or name
        with Timed(recorder, recorder.names.owned(function, f"{name}()", (name, family))):
            return original(function, *args, **kwargs)

    @table.CALL_FLAT.around
    def run_graph(original: Function, concrete: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_eager():
            return original(concrete, *args, **kwargs)
        if timed := local.pace.call:
            _note_graph(timed, concrete)
            return original(concrete, *args, **kwargs)
        name = concrete.graph.name
        with Timed(recorder, recorder.names.owned(concrete, f"{name}()", name)) as timed:
            # A ClusterCoordinator's threads make each worker's dataset like this, which is set-up.
            timed.is_warming |= threading.current_thread().name.startswith(worker_thread)
            _note_graph(timed, concrete)
            return original(concrete, *args, **kwargs)


def before_graph(concrete: Any) -> None:
    """Notes a graph that the current step runs by other means than calling it."""
    if timed := local.pace.call:
        _note_graph(timed, concrete)


def _note_graph(timed: Timed, concrete: Any) -> None:
    if concrete not in timed.step.graphs:
        timed.step.graphs.add(concrete)
        timed.is_warming, timed.grew = True, timed.call > 1
        timed.pace.warmings += 1
    timed.observer.before_graph(timed, concrete)
