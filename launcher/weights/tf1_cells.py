"""Matching a TF1 graph's ops against the equations of its cells. What does not match in full is refused."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.weights.layout import WeightsError, refuse
from launcher.weights.tf1_graph import Graph, Op, Tensor

_BLOCKS = {"LSTMBlockCell": 0, "BlockLSTM": 1}  # and the inputs that each has before x
_ARITHMETIC = ("Add", "Sub", "Mul", "AddN", "RealDiv")
_CARRYING = (
    "Merge",
    "Select",
    "Shape",
    "ZerosLike",
    "TensorArrayWriteV3",
    "TensorListSetItem",
    "TensorListPushBack",
)
_COPYING = (
    "Tile",
    "ExpandDims",
    "Reshape",
    "StridedSlice",
    "Unpack",
    "Split",
    "BroadcastTo",
    "Cast",
    "Merge",
)
_FROM_SEQUENCE = ("TensorArrayReadV3", "TensorListGetItem", "Unpack")
_REACH = 4  # ops of arithmetic that a wrapper may put around a cell


class Step(NamedTuple):
    """One use of a cell."""

    x: Tensor
    before: list[Tensor]  # h comes first
    after: list[Tensor]
    forget_bias: float = 0


def products(graph: Graph, kernel: str) -> list[Op]:
    return [op for op in graph.users(graph.variable(kernel)) if op.type in ("MatMul", *_BLOCKS)]


def splits_in_four(graph: Graph, product: Op) -> bool:
    sums = (Tensor(op) for op in graph.users(Tensor(product)))
    splits = (op for each in sums for op in graph.users(each) if op.type == "Split")
    return product.type in _BLOCKS or any(op.attr["num_split"].i == 4 for op in splits)


def lstm_step(graph: Graph, product: Op, bias: str) -> Step:
    if product.type in _BLOCKS:
        return _block_step(product)
    x, h = _joined(product)
    gates = _next(graph, _next(graph, Tensor(product), "Add", graph.variable(bias)), "Split").op
    i, g, f, o = (Tensor(gates, number) for number in range(4))
    forget_bias = 0.0
    if added := next((op for op in graph.users(f) if op.type == "Add"), None):
        forget_bias, f = _number(added.other_input(f)), Tensor(added)
    i, f, o = (_next(graph, each, "Sigmoid") for each in (i, f, o))
    kept = _next(graph, f, "Mul")
    new_c = _next(graph, kept, "Add", _next(graph, i, "Mul", _next(graph, g, "Tanh")))
    if any(op.type in ("Minimum", "ClipByValue") for op in graph.users(new_c)):
        raise refuse("clipping (cell_clip)")
    new_h = _next(graph, _next(graph, new_c, "Tanh"), "Mul", o)
    return Step(x, [h, kept.op.other_input(f)], [new_h, new_c], forget_bias)


def gru_step(graph: Graph, product: Op, bias: str, candidate: Sequence[str]) -> Step:
    x, h = _joined(product)
    activated = _next(graph, _next(graph, Tensor(product), "Add", graph.variable(bias)), "Sigmoid")
    gates = _next(graph, activated, "Split").op
    r, z = Tensor(gates, 0), Tensor(gates, 1)
    reset = _next(graph, r, "Mul", h)
    second = _next(graph, _next(graph, reset, "ConcatV2"), "MatMul", graph.variable(candidate[0]))
    rest = _next(graph, z, "Sub")
    if _joined(second.op) != (x, reset) or _number(rest.op.inputs[0]) != 1:
        raise refuse("equations that are not a GRUCell's")
    n = _next(graph, _next(graph, second, "Add", graph.variable(candidate[1])), "Tanh")
    return Step(x, [h], [_next(graph, _next(graph, z, "Mul", h), "Add", _next(graph, rest, "Mul", n))])


def check_surroundings(
    graph: Graph, step: Step, below: Sequence[Step], above: Sequence[Step]
) -> Iterator[str]:
    """Refuses wrappers that change a cell's result, and yields what has to be assumed."""
    for mixed in _mixed_with(graph, step.after[0], _REACH):
        if mixed == step.x:
            raise refuse("its input added to its output, as by ResidualWrapper or HighwayWrapper")
        if mixed in step.before:
            raise refuse("its new state mixed with the old one, as by zoneout")
    if below and step.x not in [each.after[0] for each in below]:
        if step.x.op.type not in _FROM_SEQUENCE:
            raise refuse(f"{step.x.op.type} between its layers")
        yield "its layers have separate loops, and each is taken to read the one below unchanged"
    for first in map(_first_value, step.before):
        if first.type == "Variable" and graph.is_trainable(first):
            raise refuse(f"a learned initial state ({first.name})")
        if first.type == "Variable":
            yield f"it starts from the state in {first.name}; ours is zero unless you pass `state`"
    if step.before[0].op.type == "Merge":
        others = {op.type for op in graph.users(step.after[0]) if not any(_reads(op, each) for each in above)}
        others |= {op.type for each in step.after[1:] for op in graph.users(each)} - {"Tanh"}
        if others := others - set(_CARRYING):
            yield f"after the cell its loop has {', '.join(sorted(others))}, which is left out"


def _reads(op: Op, step: Step) -> bool:
    return op.type in ("ConcatV2", *_BLOCKS) and step.x in op.inputs


def _block_step(block: Op) -> Step:
    if block.attr["use_peephole"].b:
        raise refuse("peepholes")
    if "cell_clip" not in block.attr or block.attr["cell_clip"].f > 0:
        raise refuse("clipping (cell_clip)")
    x, c, h = block.inputs[_BLOCKS[block.type] :][:3]
    forget_bias = block.attr["forget_bias"].f if "forget_bias" in block.attr else 1
    return Step(x, [h, c], [Tensor(block, 6), Tensor(block, 1)], forget_bias)


def _joined(product: Op) -> tuple[Tensor, Tensor]:
    joined = product.inputs[0].op
    if joined.type != "ConcatV2" or len(joined.inputs) != 3:
        raise refuse(f"{joined.type} where a cell joins its input and its state")
    return joined.inputs[0], joined.inputs[1]


def _next(graph: Graph, tensor: Tensor, kind: str, beside: Tensor | None = None) -> Tensor:
    users = graph.users(tensor)
    if found := next((op for op in users if op.type == kind and beside in (None, *op.inputs)), None):
        return Tensor(found)
    others = ", ".join(sorted({op.type for op in users} - set(_CARRYING))) or "nothing"
    if kind in ("Sigmoid", "Tanh"):
        raise refuse(f"another activation: {others} where a cell has {kind}")
    raise refuse(f"other equations: {others} after {tensor.op.name}, where a cell has {kind}")


def _number(tensor: Tensor) -> float:
    import tensorflow as tf

    if tensor.op.type == "Cast":
        return _number(tensor.op.inputs[0])
    if tensor.op.type != "Const" or (value := tf.make_ndarray(tensor.op.attr["value"].tensor)).size != 1:
        raise WeightsError(f"its gates depend on {tensor.op.name}, where a cell has a constant")
    return float(value.item())


def _mixed_with(graph: Graph, tensor: Tensor, reach: int) -> Iterator[Tensor]:
    for op in graph.users(tensor) if reach else ():
        if op.type in _ARITHMETIC:
            for other in set(op.inputs) - {tensor}:
                yield from _terms(other, _REACH)
            yield from _mixed_with(graph, Tensor(op), reach - 1)


def _terms(tensor: Tensor, reach: int) -> Iterator[Tensor]:
    yield tensor
    for each in tensor.op.inputs if reach and tensor.op.type in _ARITHMETIC else ():
        yield from _terms(each, reach - 1)


def _first_value(state: Tensor) -> Op:
    op = state.op
    while op.type in _COPYING:
        op = op.inputs[op.type == "Split"].op
    return op
