"""TensorFlow's private names for reading traced functions, and for running those that the pass writes."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError
from tensorflow.python.framework import config, function_def_to_graph, op_def_registry
from tensorflow.python.ops import resource_variable_ops, script_ops
from tensorflow.python.util import _pywrap_util_port

__all__ = ["AttrValue", "FunctionDef"]

_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def op_def(kind: str) -> Any:
    """The OpDef of this kind of op, or None if it is not registered."""
    return op_def_registry.get(kind)


def called_graph(graph: Any, name: str) -> tuple[Any, int, int] | None:
    """The graph of a function that `graph` calls, and how many of its inputs and outputs that function has.

    A gradient adds inputs and outputs to the graph, and makes another function of it.
    """
    while graph is not None and not (function := graph._get_function(name)):
        graph = getattr(graph, "outer_graph", None)
    if graph is None:
        return None
    if (inner := getattr(function, "graph", None)) is None:  # A function of TensorFlow 1 keeps none.
        with graph.as_default():
            inner = function_def_to_graph.function_def_to_graph(function.cached_definition)
    signature = function.cached_definition.signature
    return inner, len(signature.input_arg), len(signature.output_arg)


def takes_variables(concrete: Any) -> bool:
    """Whether a concrete function gets a variable as an argument, and not by capturing it."""
    kinds = tf.Variable, resource_variable_ops.VariableSpec
    return any(isinstance(each, kinds) for each in tf.nest.flatten(concrete.structured_input_signature))


def output_count(concrete: Any) -> int:
    """How many outputs a concrete function was traced with. A tape may have added more to its graph."""
    return len(concrete._inference_function.function_type.flat_outputs)


def call_as_traced(concrete: Any, inputs: Sequence[Any]) -> list[Any]:
    """Runs a concrete function without our hooks. `inputs` end with the captures."""
    return list(concrete._inference_function.call_flat(*inputs) or ())


def pack_outputs(concrete: Any, outputs: Sequence[Any]) -> Any:
    return concrete._inference_function.function_type.pack_output(outputs)


@contextlib.contextmanager
def errors_as_of(concrete: Any) -> Iterator[None]:
    """Gives an op's error in a rewritten function the stack at which that op was traced."""
    with InterpolateRuntimeError(function := concrete._inference_function):
        try:
            yield
        except tf.errors.OpError as error:
            own = f"{{{{function_node {tf.compat.as_str(function.name)}}}}}"
            error._message = re.sub(r"\{\{function_node shared_step_\w+\}\}", own, error.message)
            raise


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def add_function(definition: Any) -> None:
    context.ensure_initialized()
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    context.remove_function(name)


def call_function(name: str, inputs: Sequence[Any], outputs: int) -> list[Any]:
    return list(context.context().call_function(name.encode(), list(inputs), outputs) or ())


def register_callback(token: str, function: Callable[..., Any]) -> object:
    """Has an `EagerPyFunc` op with this token call the function, while the result lives.

    No tape records the call.
    """

    class Callback(script_ops.EagerFunc):  # type: ignore[misc]
        def __call__(self, device: str, token: str, args: Sequence[Any]) -> Any:
            with context.eager_mode():
                return function(*args)

    script_ops._py_funcs._funcs[token] = callback = Callback(function, [], False)
    return callback


def read_variables(handles: Sequence[Any], dtypes: list[int]) -> list[Any]:
    """Reads variables in one op. Each result shares its variable's buffer, unless that is copy-on-read."""
    attrs = ("N", len(handles), "dtypes", dtypes)
    return list(execute.execute(b"_ReadVariablesOp", len(handles), list(handles), attrs, context.context()))


def address(tensor: Any) -> int | None:
    """The address of a numeric tensor's buffer, on any device."""
    capsule = pywrap_tfe.TFE_ToDlpackCapsule(tensor)
    found: int | None = _pointer(capsule, b"dltensor")[0]
    return found


def view(tensor: Any) -> Any:
    """The tensor as an array, with no copy."""
    return tensor._numpy()


def empty(length: int, dtype: Any) -> tuple[Any, Any]:
    """A new vector on the CPU, and an array through which to fill it."""
    eager, attrs = context.context(), ("dtype", dtype.as_datatype_enum, "init", False)
    cpu, shape = _vector_on_cpu(eager, length)
    (tensor,) = pywrap_tfe.TFE_Py_Execute(eager._handle, cpu, b"Empty", [shape], attrs, 1)
    memory = (ctypes.c_char * (length * dtype.size)).from_address(address(tensor) or 0)
    return tensor, np.frombuffer(memory, dtype.as_numpy_dtype)


@functools.lru_cache(1024)
def _vector_on_cpu(eager: Any, length: int) -> tuple[str, Any]:
    return eager.host_address_space() + "/device:CPU:0", tf.constant(np.array([length], np.int32))


def multiplies_with_eigen() -> bool:
    return not (_pywrap_util_port.IsMklEnabled() or tf.config.list_logical_devices("GPU"))


def is_eager_by_default() -> bool:
    """Whether `disable_eager_execution` has not been called. Tracing a graph does not change this."""
    return bool(context.default_execution_mode == context.EAGER_MODE)


def eager_mode() -> Any:
    return context.eager_mode()


def shorten_recovery_wait(manager: Any) -> None:
    """Has a SessionManager ask for the chief every second, unless the script has chosen another pause."""
    if manager._recovery_wait_secs == 30:
        manager._recovery_wait_secs = 1


def is_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())


def set_deterministic(is_on: bool) -> None:
    (config.enable_op_determinism if is_on else config.disable_op_determinism)()
