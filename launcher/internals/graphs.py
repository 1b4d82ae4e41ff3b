"""The private attributes of TensorFlow's graphs, ops and functions. Importing this imports no TensorFlow."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.internals import table


def op_number(op: Any) -> int:
    """Counts from 1 in the order in which a graph's ops were made, as the graph's `version` does."""
    return int(op._id) - 1  # The ids begin at 2, after a source and a sink.


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def takes_variables(op: Any) -> list[bool]:
    """For each input, whether the op takes a variable itself, and not its value."""
    return [dtype._is_ref_dtype or dtype.name == "resource" for dtype in op._input_types]


def set_device(op: Any, device: str) -> None:
    op._set_device_from_string(device)


def replace_input(op: Any, index: int, tensor: Any) -> None:
    op._update_input(index, tensor)


def locked(graph: Any) -> contextlib.AbstractContextManager[Any]:
    """A lock that keeps other threads from adding ops to the graph."""
    lock: contextlib.AbstractContextManager[Any] = graph._lock
    return lock


def called(graph: Any, name: str) -> Any:
    """The graph of the function that an op of `graph` calls by this name."""
    while not (function := graph._get_function(name)):
        graph = graph.outer_graph
    return function.graph


def outwards(graph: Any) -> Iterator[Any]:
    """A function's graph, and then those of the functions that it is traced in."""
    while graph is not None and graph.building_function:
        yield graph
        graph = graph.outer_graph


def forward_graph(graph: Any) -> Any:
    """For the gradient of a loop or a branch, the graph that it is the gradient of. Otherwise None."""
    return getattr(graph, "_forward_graph", None)


def is_control_flow(graph: Any) -> bool:
    """Whether a graph is the body or condition of a loop, a branch, or the gradient of one."""
    return bool(getattr(graph, "is_control_flow_graph", False)) or forward_graph(graph) is not None


def is_scratch(graph: Any) -> bool:
    """Whether Keras traces this graph only to learn a layer's shapes."""
    return any(table.SCRATCH_GRAPH.attribute in each.name for each in outwards(graph))


def is_captured(handle: Any, graph: Any) -> bool:
    return any(id(handle) in each.function_captures.by_val_external for each in outwards(graph))


def is_eager(tensor: Any) -> bool:
    return hasattr(tensor, "_numpy")


def must_compile(attrs: Mapping[str, Any]) -> bool:
    """Whether a function with these attributes is compiled by XLA."""
    value = attrs.get("_XlaMustCompile")
    return bool(getattr(value, "b", value))


def has_jit_compile(concrete: Any) -> bool:
    return must_compile(concrete._attrs)


def function_name(function: Any) -> str:
    """The name of a `tf.function`."""
    return str(function._name)


def scheduled_function(closure: Any) -> Any:
    """The concrete function that a ClusterCoordinator's closure runs, or None for a Python function."""
    return getattr(closure, "_concrete_function", None)
