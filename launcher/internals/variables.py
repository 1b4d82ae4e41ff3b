"""TensorFlow's private names for moving an eager variable. Importing this imports no TensorFlow."""

from typing import Any

from launcher.internals import table


def handle_of(variable: Any) -> Any:
    """The variable's handle. Placement patches `variable.handle` to count as a use, and this does not."""
    return variable._handle


def has_handle(value: Any) -> bool:
    return hasattr(value, "_handle")


def inside_keras(variable: Any) -> Any:
    """The tf.Variable that holds a Keras 3 variable's value."""
    return variable._value


def is_movable(variable: Any) -> bool:
    """Whether a variable is eager, and of no subclass that may keep its handle elsewhere too."""
    plain = table.MAKE_VARIABLE.owner, table.MAKE_LIFTED_VARIABLE.owner
    return not variable._in_graph_mode and type(variable) in plain


def move_here(variable: Any) -> None:
    """Gives a variable a new handle on the current device, with its present value."""
    import tensorflow as tf
    from tensorflow.python.ops.resource_variable_ops import _variable_handle_from_shape_and_dtype

    old, name = variable._handle, variable._shared_name or "Variable"
    new = _variable_handle_from_shape_and_dtype(variable.shape, variable.dtype, None, name, False)
    if tf.raw_ops.VarIsInitializedOp(resource=old):
        value = tf.raw_ops.ReadVariableOp(resource=old, dtype=variable.dtype)
        tf.raw_ops.AssignVariableOp(resource=new, value=value)
    variable._handle = new
