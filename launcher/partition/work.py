"""An estimate of how much of a step's work on the batch is shared, and of which op keeps the rest from it.

Work on the weights alone, such as the optimiser's, is done by every worker and is not counted.
"""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from launcher.partition import sizes
from launcher.partition.graph import Function, Node, Tensor
from launcher.partition.layouts import Value
from launcher.partition.sizes import Sizes

_HEAVY = ("MatMul", "Einsum", "Conv2D", "Conv3D", "Conv2dNative")
_FREE = ("Reshape", "Squeeze", "ExpandDims", "Const", "Assert", "PrintV2", "ReadVariableOp", "EnsureShape")
_WITHOUT_ELEMENTS = {tf.variant, tf.resource}
_FLOPS_AN_ELEMENT = 8  # An op that only passes over memory takes about as long as this many.
_GUESS = 32  # for a length or a loop's iterations that only the run will tell


class Cost(NamedTuple):
    node: Node
    inputs: list[Value]
    outputs: list[Value]
    culprit: Node | None  # the op that kept it from being shared, if one did
    is_shared: bool = False


class Work(NamedTuple):
    shared: float
    repeated: dict[Node, float]  # by the op that is to blame


def is_heavy(node: Node) -> bool:
    return node.kind == "Conv" or any(word in node.kind for word in _HEAVY)


def measure(function: Function, costs: Mapping[Node, Cost], rows: int, weights: Collection[object]) -> Work:
    """Estimates a function's floating-point operations. `weights` has the variables' shapes."""
    totals: dict[Node | None, float] = collections.defaultdict(float)

    def add(cost: Cost, times: float) -> None:
        if (node := cost.node).kind in _FREE:
            return
        inputs, outputs = _shapes(cost.inputs, node.inputs), _shapes(cost.outputs, node.outputs)
        if not (cost.is_shared or is_heavy(node)):  # Only its part on the batch counts.
            inputs, outputs = ([() if each in weights else each for each in own] for own in (inputs, outputs))
            if not (any((*inputs, *outputs)) and (cost.culprit or _has_rows(outputs, rows))):
                return
        flops = _flops(node, _lengths(inputs, rows), _lengths(outputs, rows))
        totals[None if cost.is_shared else cost.culprit or node] += times * flops

    def walk(inner: Function, times: float) -> None:
        for node in inner.nodes():
            if node in costs:
                add(costs[node], times)
            for called in node.functions:
                is_loop = "While" in node.kind
                walk(called, times * _iterations(node) if is_loop else times / len(node.functions))

    walk(function, 1)
    return Work(totals.pop(None, 0), {node: flops for node, flops in totals.items() if node and flops})


def _shapes(values: Sequence[Value], traced: Sequence[Tensor]) -> list[Sizes]:
    """The values' sizes, with the lengths that TensorFlow knows. A list or a handle has no elements."""
    shapes = []
    for at, value in enumerate(values):
        own, fixed = value.sizes or (), traced[at].shape if len(values) == len(traced) else None
        if fixed is not None and len(fixed) == len(own):
            own = tuple(mine if known is None else known for mine, known in zip(own, fixed, strict=True))
        shapes.append(() if value.tensor.dtype in _WITHOUT_ELEMENTS else own)
    return shapes


def _lengths(shapes: list[Sizes], rows: int) -> list[list[int]]:
    return [[sizes.estimate(each, rows, _GUESS) for each in shape] for shape in shapes]


def _iterations(loop: Node) -> int:
    """A loop's `maximum_iterations`, which is exact for a recurrent layer, or else a guess."""
    most = tf.get_static_value(loop.origin.inputs[1]) if len(loop.origin.inputs) > 1 else None
    return int(most) if most is not None and most.shape == () and most > 0 else _GUESS


def _has_rows(shapes: list[Sizes], rows: int) -> bool:
    """Whether a shape has the batch's rows, as noise does with no split input. Vectors don't count."""
    lengths = (length for shape in shapes if shape[1:] for length in shape[:2])
    return any(length == rows or sizes.quotient(length, sizes.ROWS) for length in lengths)


def _flops(node: Node, inputs: list[list[int]], outputs: list[list[int]]) -> float:
    kind, elements = node.kind, list(map(math.prod, [*inputs, *outputs]))
    if not is_heavy(node):
        reads_a_part = "Gather" in kind or kind in ("Slice", "StridedSlice")
        return _FLOPS_AN_ELEMENT * max(elements[reads_a_part:], default=0)
    if "Conv" not in kind:  # Each index is in two of the three tensors, unless it is a batch's.
        return 2 * math.sqrt(math.prod(elements) / max(1, _batch(node, inputs, outputs[0])))
    kernel = outputs[0] if "Filter" in kind else inputs[1]
    features = inputs[2] if "Backprop" in kind else outputs[0]
    return 2 * math.prod(features) * math.prod(kernel[: -2 if "Depthwise" in kind else -1])


def _batch(node: Node, inputs: list[list[int]], result: list[int]) -> int:
    """The product of the lengths that both factors of a product have, and its result too."""
    if len(inputs) < 2:
        return 1
    if node.kind != "Einsum":
        return math.prod(map(min, inputs[0][-3::-1], inputs[1][-3::-1]))
    left, right, made = node.attr("equation").decode().replace("...", ".").replace("->", ",").split(",")
    before, dots, after = made.partition(".")
    lengths = dict(zip(before, result, strict=False)) | dict(zip(after[::-1], result[::-1], strict=False))
    lengths[dots] = math.prod(result[len(before) : len(result) - len(after)])
    return math.prod(lengths.get(letter, 1) for letter in made if letter in left and letter in right)
