"""A traced `tf.function`'s graph as a Function. Calls are inlined, but for those that XLA compiles."""

from typing import Any

import tensorflow as tf

from launcher.internals.tensorflow import called_graph, op_def
from launcher.partition.graph import Function, Node, Shape, Tensor, UnsupportedError

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_CALLED = {
    **dict.fromkeys(_CALLS, ("f",)),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
}
# These describe the whole batch's shapes, or nodes and inputs that may be gone.
_STALE_ATTRS = (
    *("_output_shapes", "_class", "_read_only_resource_inputs", "_collective_manager_ids"),
    *("_input_hostmem", "_output_hostmem"),
)


def read(graph: Any, inputs: int | None = None, outputs: int | None = None) -> Function:
    function = Function()
    function.arguments = [function.new_argument(each.dtype, _shape(each)) for each in graph.inputs[:inputs]]
    function.outputs, function.effects = _inline(function, graph, function.arguments, outputs, "", [])
    return function


def _inline(
    function: Function,
    graph: Any,
    arguments: list[Tensor],
    outputs: int | None,
    prefix: str,
    after: list[Node],
) -> tuple[list[Tensor], list[Node]]:
    results = graph.outputs[:outputs]
    tensors = {id(inner): outer for inner, outer in zip(graph.inputs, arguments, strict=False)}
    nodes: dict[Any, Node | None] = dict.fromkeys(each.op for each in graph.inputs[: len(arguments)])
    for op in _in_order([*(each.op for each in results), *graph.control_outputs], set(nodes)):
        inputs = [tensors[id(each)] for each in op.inputs]
        controls = [node for each in op.control_inputs if (node := nodes[each])]
        if after and (not inputs or any(nodes[each.op] is None for each in op.inputs)):
            controls += after
        made, nodes[op] = _read_op(function, op, inputs, controls, prefix)
        tensors |= zip(map(id, op.outputs), made, strict=False)
    # A call has all its effects even if it is made only for an output.
    calls = [op for op, node in nodes.items() if node and node.origin is None and node.controls]
    effects = [node for op in dict.fromkeys([*graph.control_outputs, *calls]) if (node := nodes[op])]
    return [tensors[id(each)] for each in results], effects


def _read_op(
    function: Function, op: Any, inputs: list[Tensor], controls: list[Node], prefix: str
) -> tuple[list[Tensor], Node]:
    """Reads one op. Returns its outputs, and the node to wait for in its place."""
    definition, name = op.node_def, prefix + op.name
    attrs = definition.attr
    for stale in _STALE_ATTRS:
        if stale in attrs:
            del attrs[stale]
    is_compiled = op.type in _CALLS and "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b
    # A call of a function of TensorFlow 1, as in `tf.nn.ctc_loss`, has that function's name as its type.
    if (op.type in _CALLS and not is_compiled) or op_def(op.type) is None:
        inner, _, count = _called(op, attrs["f"].func.name if op.type in _CALLS else op.type)
        start = [Node(function, f"{name}/start", "NoOp", [], [], {}, controls)] if controls else []
        outputs, effects = _inline(function, inner, inputs, count, f"{name}/", start)
        return outputs, Node(function, f"{name}/done", "NoOp", [], [], {}, [*start, *effects])
    if op.type == "Placeholder":
        raise UnsupportedError(f"its graph has a placeholder, {name}")
    node = Node(function, name, op.type, inputs, (each.dtype for each in op.outputs), attrs, controls)
    node.origin = op
    if definition.device:
        device = tf.DeviceSpec.from_string(definition.device)
        node.device = device.replace(job=None, replica=None, task=None).to_string()
    for tensor, traced in zip(node.outputs, op.outputs, strict=True):
        tensor.shape = _shape(traced)
    for attr in _CALLED.get(op.type, ()):
        named = attrs[attr].list.func or [attrs[attr].func]
        node.called[attr] = [read(*_called(op, each.name)) for each in named]
        node.called[attr][0].is_compiled = is_compiled
    return node.outputs, node


def _called(op: Any, name: str) -> tuple[Any, int, int]:
    if not (found := called_graph(op.graph, name)):
        raise UnsupportedError(f"{op.name} calls the function {name}, which has no graph")
    return found


def _in_order(last: list[Any], known: set[Any]) -> list[Any]:
    """The ops that `last` needs, each after its inputs, and otherwise in the order of tracing."""
    needed, pending = {}, list(last)
    while pending:
        if (op := pending.pop()) not in needed and op not in known:
            needed[op] = [*(each.op for each in op.inputs), *op.control_inputs]
            pending += needed[op]
    # A loop's gradient gives it inputs that were made after it.
    pending = [op for op in reversed(last[0].graph.get_operations()) if op in needed] if last else []
    order = []
    while pending:
        if missing := [each for each in needed[pending[-1]] if each not in known]:
            pending += missing
        elif (op := pending.pop()) not in known:
            known.add(op)
            order.append(op)
    return order


def _shape(tensor: Any) -> Shape:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
