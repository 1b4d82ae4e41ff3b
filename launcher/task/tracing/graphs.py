"""The graphs behind a `tf.function`. Needs its `_function_cache`; without that, there are none."""

from typing import Any


def of(function: Any) -> list[Any]:
    """Its concrete functions, oldest first. A concrete function stands for itself."""
    if hasattr(function, "graph"):
        return [function]
    return list(cache.values()) if (cache := getattr(function, "_function_cache", None)) else []


def count(function: Any) -> int:
    return len(getattr(function, "_function_cache", ()))


def describe(function: Any, inputs: dict[str, list[str]], sizes: dict[str, int]) -> None:
    """Add what the profiler doesn't record: each op's inputs and, where it is fixed, its output's size."""
    for concrete in of(function)[-1:]:
        for op in concrete.graph.get_operations():
            inputs[op.name] = [tensor.op.name for tensor in op.inputs] + [c.name for c in op.control_inputs]
            if len(op.outputs) == 1 and (output := op.outputs[0]).dtype.is_numeric:
                count = output.shape.num_elements()
                if count is not None:
                    sizes[op.name] = count * output.dtype.size
