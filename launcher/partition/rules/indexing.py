"""Lookups, and the sums by index that are their gradients."""

from launcher.partition import sizes
from launcher.partition.graph import Node
from launcher.partition.labels import Labels, axes, labelled
from launcher.partition.layouts import UnknownError, Value
from launcher.partition.sizes import Size

_SMALL_TABLE = 1 << 16  # elements


@labelled("GatherV2")
def gather(node: Node, inputs: list[Value]) -> Labels:
    table, indices = inputs[:2]
    (axis,), batch = inputs[2].axes(table.rank), node.attr("batch_dims", 0)
    batch += indices.rank * (batch < 0)
    own = [("index", at) for at in range(batch, indices.rank)]
    every = axes(table.rank, [axis])
    return Labels([every, [*every[:batch], *own]], [[*every[:axis], *own, *every[axis + 1 :]]])


@labelled("ResourceGather")
def embedding(node: Node, inputs: list[Value]) -> Labels | None:
    if node.attr("batch_dims") or (shape := node.outputs[0].shape) is None:
        return None
    own = axes(inputs[1].rank)
    return Labels([(), own], [[*own, *[None] * (len(shape) - len(own))]])


@labelled("GatherNd")
def gather_by_coordinates(node: Node, inputs: list[Value]) -> Labels:
    table, indices = inputs
    if not isinstance(depth := indices.shape[-1], int):
        raise UnknownError
    own, rest = [("index", at) for at in range(indices.rank - 1)], axes(table.rank, range(depth))
    return Labels([rest, own], [[*own, *rest[depth:]]])


@labelled("OneHot")
def one_hot(node: Node, inputs: list[Value]) -> Labels:
    own = axes(inputs[0].rank)
    axis = node.attr("axis", -1) % (len(own) + 1)
    return Labels([own], [[*own[:axis], None, *own[axis:]]])


@labelled("UnsortedSegmentSum")
def segment_sum(node: Node, inputs: list[Value]) -> Labels:
    data, indices = inputs[:2]
    every = axes(data.rank)
    own, segments = every[: indices.rank], inputs[2].known
    is_dense = segments is not None and is_worth_summing(
        segments.item(), sizes.product(indices.shape), sizes.product(data.shape[indices.rank :])
    )
    return Labels([every, own], [[None, *every[indices.rank :]]], unsplit=() if is_dense else own)


def is_worth_summing(length: Size, updates: Size, width: Size) -> bool:
    """Whether to sum a whole table. A few updates to a large one are cheaper to all-gather."""
    is_small = (sizes.static(length * width) or _SMALL_TABLE + 1) <= _SMALL_TABLE
    return isinstance(length, int) and (length <= (sizes.static(updates) or 0) or is_small)


@labelled("MatrixDiagV3")
def diagonal_matrix(node: Node, inputs: list[Value]) -> Labels | None:
    batch = axes(inputs[0].rank - 1)
    return Labels([batch], [[*batch, None, None]]) if len(set(inputs[1].ints)) == 1 else None


@labelled("MatrixDiagPartV3")
def diagonal(node: Node, inputs: list[Value]) -> Labels | None:
    batch = axes(inputs[0].rank - 2)
    return Labels([batch], [[*batch, None]]) if len(set(inputs[1].ints)) == 1 else None
