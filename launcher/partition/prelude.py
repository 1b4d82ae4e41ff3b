"""Cuts off the start of a step that only the lead can run, or that has no rule: iterators, text and tables.

It runs first, as a function of its own, and what it makes is the rest's input. Its rows can then be counted
and scattered, whatever ops made them.
"""

from collections.abc import Collection
from typing import NamedTuple

from launcher.partition.graph import Function, Node, Tensor, ancestors
from launcher.partition.interpreter import RULES, SHAPE_READERS

_SHAPING = ("EnsureShape", "Reshape", "Cast", "Identity")


class Cut(NamedTuple):
    prelude: Function | None  # It takes the step's arguments.
    rest: Function  # It takes some of the step's arguments, and then the prelude's outputs.
    kept: list[int]  # the positions of those arguments


def cut(step: Function, variables: Collection[int], batch: Collection[int]) -> Cut:
    """Cuts off the prelude, and turns `step` into the rest. The collections hold arguments' positions."""
    moved = _moved(step, variables, batch)
    arguments, made = step.arguments, {}
    copies: dict[Node, Node] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor.node in copies:
            return copies[tensor.node].outputs[tensor.index]
        if tensor.node in moved and tensor not in made:
            made[tensor] = step.new_argument(tensor.dtype, tensor.shape)
        return made.get(tensor, tensor)

    prelude = Function()
    prelude.arguments = arguments
    prelude.effects = sorted((node for node in moved if node.is_stateful), key=lambda node: node.number)
    # The prelude keeps its ancestors, and the rest gets copies of those that it needs.
    before = ancestors(moved)
    for node in step.nodes():
        if node not in moved:
            inputs = list(map(stand_in, node.inputs))
            controls = [copies.get(each, each) for each in node.controls if each not in moved]
            if node in before:
                copies[node] = _copy(node)
            copies.get(node, node).inputs, copies.get(node, node).controls = inputs, controls
    step.outputs = list(map(stand_in, step.outputs))
    step.effects = [copies.get(node, node) for node in step.effects if node not in moved]
    used = {*step.outputs, *(tensor for node in step.nodes() for tensor in node.inputs)}
    kept = [at for at, argument in enumerate(arguments) if argument in used]
    prelude.outputs = [tensor for tensor, argument in made.items() if argument in used]
    step.arguments = [*(arguments[at] for at in kept), *(made[tensor] for tensor in prelude.outputs)]
    return Cut(prelude if moved else None, step, kept)


def _moved(step: Function, variables: Collection[int], batch: Collection[int]) -> set[Node]:
    late = {step.arguments[at].node for at in variables}  # what has to wait for the variables
    fed = {each.node for at, each in enumerate(step.arguments) if at in batch or not each.is_numeric} - late
    moved: set[Node] = set()
    for node in step.nodes():
        is_fed = any(each.node in fed for each in node.inputs)
        # A callback's result has no known rank, and so no rows, until an op gives it a shape.
        is_shapeless = any(each.node in moved and each.shape is None for each in node.inputs)
        is_foreign = is_fed and (_is_foreign(node) or (is_shapeless and node.kind in _SHAPING))
        if any(each in late for each in node.predecessors) or (node.is_stateful and not is_foreign):
            late.add(node)
        elif is_foreign:
            moved.add(node)
        if is_fed and node.kind not in SHAPE_READERS:
            fed.add(node)
    return moved


def _is_foreign(node: Node) -> bool:
    if node.kind == "Assert" or "TensorList" in node.kind:
        return False
    if any(not each.is_numeric and each.node.kind != "Const" for each in node.inputs):
        return not node.called or all(each.dtype.name != "variant" for each in node.inputs)
    # These ops make lengths that are not the batch's, and might be mistaken for it.
    return node.kind not in RULES and node.kind not in ("Unique", "UniqueV2", "Where")


def _copy(node: Node) -> Node:
    new = Node(node.function, node.name, node.kind, [], (each.dtype for each in node.outputs), node.attrs)
    new.number, new.called, new.device, new.origin = node.number, node.called, node.device, node.origin
    for tensor, old in zip(new.outputs, node.outputs, strict=True):
        tensor.shape = old.shape
    return new
