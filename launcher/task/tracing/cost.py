"""How many ops a trace would record, known before it is taken.

Both tracers record every op of every iteration of a loop, at some kilobytes each, and neither has a cap.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from launcher.internals.graphs import called as called_graph

MOST_OPS = 20_000  # in one traced call
_FASTEST_OP_NS = 2000  # in a loop, whose every iteration waits for the one before
_FREE = {"Const", "Identity", "IdentityN", "Placeholder", "NoOp"}
_SAME_VALUE = {"Identity", "Cast", "Enter"}
_LOOPS = {"While", "StatelessWhile"}


class Cost(NamedTuple):
    ops: int  # with one iteration for a loop of unknown length
    is_open_ended: bool  # it has such a loop

    def likely_ops(self, last_ns: int) -> float:
        """The estimated ops of one call. `last_ns` is how long the last untraced call took, or 0."""
        if not self.is_open_ended:
            return self.ops
        return max(self.ops, last_ns / _FASTEST_OP_NS) if last_ns else float("inf")


def of_function(graph: Any, is_compiled: bool = False) -> Cost:
    return Cost(1, False) if is_compiled else _of_ops(graph.get_operations())


def of_fetches(ops: Iterable[Any]) -> Cost:
    return _of_ops(needed(ops), ())


def needed(ops: Iterable[Any]) -> Iterator[Any]:
    """The ops, and all that they depend on."""
    pending = list(ops)
    seen = set(pending)
    while pending:
        yield (op := pending.pop())
        earlier = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen
        seen |= earlier
        pending += earlier


def inner_graphs(op: Any) -> list[Any]:
    """The graphs that an op calls: a loop's condition and then its body, or each branch."""
    names = {"While": ("cond", "body"), "If": ("then_branch", "else_branch"), "PartitionedCall": ("f",)}
    kind = op.type.removeprefix("Stateless").removeprefix("Stateful")
    called = (
        op.get_attr("branches") if kind == "Case" else [op.get_attr(each) for each in names.get(kind, ())]
    )
    return [called_graph(op.graph, each.name) for each in called]


def is_compiled(op: Any) -> bool:
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def _of_ops(ops: Iterable[Any], free: Iterable[str] = _FREE) -> Cost:
    total, is_open_ended = 0, False
    for op in ops:
        total += op.type not in free
        if op.type == "LoopCond":  # TensorFlow 1's loops have no body of their own to count.
            is_open_ended = True
        elif (graphs := inner_graphs(op)) and not is_compiled(op):
            trips = _trips(op) if op.type in _LOOPS else 1
            costs = [_of_ops(graph.get_operations(), free) for graph in graphs]
            # Each of a loop's variables passes a Merge, a Switch and a NextIteration.
            each_trip = sum(cost.ops for cost in costs) + 3 * len(op.inputs) * (op.type in _LOOPS)
            total += each_trip * (trips or 1)
            is_open_ended |= trips is None or any(cost.is_open_ended for cost in costs)
        if total > MOST_OPS:
            break
    return Cost(total, is_open_ended)


def _trips(loop: Any) -> int | None:
    """A loop's trip count: the smallest constant bound in a condition such as `i < n`, if any."""
    condition = inner_graphs(loop)[0]
    outer = {inner.name: tensor for inner, tensor in zip(condition.inputs, loop.inputs, strict=False)}
    ops = condition.get_operations()
    if any(op.type in ("LogicalOr", "LogicalNot") for op in ops):
        return None
    limits = (
        op.inputs[1] for op in ops if op.type in ("Less", "LessEqual") and op.inputs[1].dtype.is_integer
    )
    bounds = [_fixed(outer.get(limit.name, limit)) for limit in limits]
    return min((bound for bound in bounds if bound and bound > 0), default=None)


def _fixed(tensor: Any) -> int | None:
    import tensorflow as tf

    op = tensor.op
    if op.type in _SAME_VALUE:
        return _fixed(op.inputs[0])
    if op.type in _LOOPS:  # A gradient's loop runs as often as the forward one did.
        return None if tensor.value_index else _trips(op)
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape":
        axis, shape = tf.get_static_value(op.inputs[1]), op.inputs[0].op.inputs[0].shape
        return None if axis is None or not shape.rank else shape[int(axis[0])]
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return None if value is None else int(value)
