"""Writing into a tensor by coordinates, as a confusion matrix and the scan in CTC do."""

from launcher.partition import folding, sizes
from launcher.partition.graph import Node, as_attrs
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.labels import Axes, Labels, axes, labelled
from launcher.partition.layouts import WHOLE, UnknownError, Value
from launcher.partition.rules.indexing import is_worth_summing
from launcher.partition.rules.shapes import fill


@labelled("ScatterNd")
def scatter(node: Node, inputs: list[Value]) -> Labels:
    shape = tuple(folding.elements(inputs[2]))
    points, result, updates = _labels(inputs[0], len(shape))
    depth = result.count(None)
    lengths = (shape[:depth], inputs[0].shape[:-1], shape[depth:])
    is_summed = node.outputs[0].dtype.is_numeric and is_worth_summing(*map(sizes.product, lengths))
    return Labels([points, updates], [result], shapes={2: result}, unsplit=() if is_summed else points)


@labelled("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax")
def scatter_into(node: Node, inputs: list[Value]) -> Labels:
    points, _, updates = _labels(inputs[1], inputs[0].rank)
    every = axes(inputs[0].rank)
    indexed = [each for each in every if each not in updates]
    return Labels([every, points, updates], [every], unsplit=[*points, *indexed])


@rule("Empty", always=True)
def empty(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Treats Empty as a Fill with zeros. It is marked as stateful only to keep its buffer apart."""
    traced = node.outputs[0]
    if not traced.is_numeric:
        return None
    attrs = as_attrs("Fill", {"T": traced.dtype, "index_type": inputs[0].tensor.dtype})
    twin = Node(node.function, node.name, "Fill", [], [traced.dtype], attrs)
    twin.origin, twin.outputs[0].shape = node.origin, traced.shape
    return fill(into, twin, [inputs[0], Value(into.constant(0, traced.dtype), WHOLE, ())])


def _labels(indices: Value, rank: int) -> tuple[Axes, Axes, Axes]:
    """The labels of the indices, of the tensor that they index, and of the updates."""
    if indices.rank < 2 or not isinstance(depth := indices.shape[-1], int):
        raise UnknownError
    points, result = [("index", at) for at in range(indices.rank - 1)], axes(rank, range(depth))
    return points, result, [*points, *result[depth:]]
