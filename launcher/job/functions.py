"""Timing each outermost call of a `tf.function`: the steps of eager and strategy programs."""

import threading
from typing import Any

from launcher.job.patching import Function, around
from launcher.job.steps import Recorder, Timed


class _Nesting(threading.local):
    inside = False


def install(recorder: Recorder) -> None:
    from tensorflow.python.distribute.coordinator.cluster_coordinator import Worker
    from tensorflow.python.eager import context
    from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function as TfFunction

    nesting = _Nesting()

    def timed(function: Any, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if nesting.inside or not context.executing_eagerly():
            return original(*args, **kwargs)
        nesting.inside = True
        try:
            step = recorder.step("function", f"{name}()")
            with Timed(recorder, step, function=function):
                return original(*args, **kwargs)
        finally:
            nesting.inside = False

    @around(TfFunction, "__call__")
    def call(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return timed(function, function._name, original, function, *args, **kwargs)

    @around(Worker, "_process_closure")
    def process_closure(original: Function, worker: Any, closure: Any) -> Any:
        """ClusterCoordinator.schedule returns at once; the step is a worker's thread seeing it through."""
        function = getattr(closure, "_concrete_function", None)
        name = function.graph.name if function is not None else "scheduled"
        return timed(function, name, original, worker, closure)


def describe(function: Any, inputs: dict[str, list[str]], sizes: dict[str, int]) -> None:
    """Add what the profiler doesn't record: each op's inputs and, where it is fixed, its output's size."""
    variants = function._function_cache.values() if hasattr(function, "_function_cache") else [function]
    for concrete in list(variants)[-1:]:
        for op in concrete.graph.get_operations():
            inputs[op.name] = [tensor.op.name for tensor in op.inputs] + [c.name for c in op.control_inputs]
            if len(op.outputs) == 1 and (output := op.outputs[0]).dtype.is_numeric:
                count = output.shape.num_elements()
                if count is not None:
                    sizes[op.name] = count * output.dtype.size
