"""Placing the ops of each tf.function, loop and branch."""

from typing import Any

from launcher.internals import graphs, table
from launcher.internals.hooks import Function, around
from launcher.records.placement import HOME
from launcher.task.placing.describing import Description
from launcher.task.placing.placer import Placer, move
from launcher.task.placing.variables import HOME_DEVICE, Variables, now
from launcher.text import listing, short_name


def install(placer: Placer, variables: Variables) -> None:
    import tensorflow as tf

    @table.FINISH_FUNCTION.around
    def finish(original: Function, name: Any, graph: Any, attrs: Any, *args: Any, **kwargs: Any) -> Any:
        if not graphs.is_scratch(graph):
            for handle in graph.external_captures:
                variables.freeze(handle)
            if not (now.is_input or table.IS_SAVING.get()()):
                _place(placer, variables, graph, graphs.must_compile(attrs or {}))
        return original(name, graph, attrs, *args, **kwargs)

    @table.TRACE_INPUT_FUNCTION.around
    def trace_input(original: Function, *args: Any, **kwargs: Any) -> None:
        before, now.is_input = now.is_input, True
        try:
            original(*args, **kwargs)
        finally:
            now.is_input = before

    @around(tf.distribute.ReplicaContext, "all_reduce")
    def all_reduce(original: Function, replica: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
        """Skips an optimiser's sum over the one replica, which would lead all gradients through one task."""
        is_plain = all(isinstance(each, (tf.Tensor, tf.IndexedSlices)) for each in tf.nest.flatten(value))
        if is_plain and replica.num_replicas_in_sync == 1:
            return value
        return original(replica, reduce_op, value, options)


def install_for_keras() -> None:
    @table.AUTO_JIT_COMPILE.around
    def compiles(original: Function, *args: Any) -> bool:
        """Keeps Keras from compiling the whole step into one op, as it would where there is a GPU."""
        return False


def _place(placer: Placer, variables: Variables, graph: Any, is_compiled: bool) -> None:
    import tensorflow as tf

    found = Description()
    found.add_function(graph, variables.held)
    nodes = found.nodes
    wanted = {node.task if node.role == "variable" else placer.named(node.path) for node in nodes} - {None}
    is_block = graphs.is_control_flow(graph)
    if is_compiled:
        return _check_compiled(placer, graph, {node.task for node in nodes if node.role == "variable"})
    if is_block and len(wanted) < 2:  # It goes wherever its op goes, unless the script itself has split it.
        is_split = placer.keeps_devices and len({node.task for node in nodes} - {"", HOME}) > 1
        tasks = [HOME if node.role == "home" else node.task * is_split for node in nodes]
    elif wanted - {HOME}:
        tasks = placer.tasks(nodes)
        _read_once(found.ops)
    else:
        return None
    inner = [(op, task) for op, task in zip(found.ops, tasks, strict=True) if op.type != "Placeholder"]
    home = HOME_DEVICE if tf.compat.v1.executing_eagerly_outside_functions() else None
    return move((op for op, _ in inner), (task for _, task in inner), home)


def _check_compiled(placer: Placer, graph: Any, tasks: set[str]) -> None:
    is_outermost = not graph.outer_graph.building_function
    if len(tasks) > 1 or (is_outermost and tasks - {HOME}):
        spanned = listing(sorted(map(short_name, tasks | ({HOME} if is_outermost else set()))))
        placer.refuse(
            f"compiles {graph.name} with XLA, which cannot span {spanned}",
            "Leave jit_compile=True out, or keep it to functions inside one layer.",
        )


def _read_once(ops: list[Any]) -> None:
    """Merges reads of one scalar. An optimiser reads its step count for each variable, and each is sent."""
    first: dict[tuple[Any, ...], Any] = {}
    for op in ops:
        if op.type == "ReadVariableOp" and op.outputs[0].shape.rank == 0:
            read = first.setdefault((op.inputs[0].op, op.inputs[0].value_index, *op.control_inputs), op)
            for user in op.outputs[0].consumers() if read is not op else ():
                for at in (at for at, each in enumerate(user.inputs) if each is op.outputs[0]):
                    graphs.replace_input(user, at, read.outputs[0])
