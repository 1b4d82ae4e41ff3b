"""Gathers and scatters whose indices are built on `range(rows)`, as `batch_dims` and its gradient have them.

Such an index nearly always points into its own row, but only the run can tell. So the workers all-reduce one
flag, and gather the whole inputs only if some index points into another worker's rows. The estimate of work
assumes that none does.
"""

import tensorflow as tf

from launcher.partition import folding, messages, sizes
from launcher.partition.graph import Function, Node, Tensor
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.layouts import WHOLE, Split, UnknownError, Value
from launcher.partition.rules.control_flow import share_captures
from launcher.partition.sizes import Sizes

# Ops through which a row's number gets into its indices.
_KEEP_THE_ROW = {
    *("Add", "AddV2", "BroadcastTo", "Cast", "ConcatV2", "ExpandDims", "Identity", "Mul", "Pack", "Reshape"),
    *("Squeeze", "Tile", "Transpose"),
}


@rule("Range")
def count(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Splits `range(rows)`, which TensorFlow doesn't know to be as long as the batch."""
    start, stop, step = (folding.elements(each).item() for each in inputs)
    if start != 0 or sizes.quotient(stop, step) != into.rows:
        return None
    return [into.split_if_rows(*into.replicate(node, inputs, [(into.rows,)]))]


@rule("GatherNd GatherV2")
def gather(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    table, indices = inputs[:2]
    rows, has_coordinates = table.split, node.kind == "GatherNd"
    if not (rows and rows[:2] == (0, 1)) or table.recompute or not _counts_rows(into, node.inputs[1]):
        return None
    if not has_coordinates and (node.attr("batch_dims") or inputs[2].axes(table.rank) != [0]):
        return None
    points, depth = _points(indices, has_coordinates)
    layout, shape = _layout(into, points, indices), (*points, *table.shape[depth:])
    given = [table, Value(into.to(indices, layout), layout, indices.sizes), *inputs[2:]]
    length = into.item(into.shape_of(table), 0)
    shifted, strays = _shifted(into, given[1].tensor, length, depth if has_coordinates else None)
    local = [table.tensor, shifted, *map(into.whole, inputs[2:])]
    made = _local_unless(into, node, strays, local, given, layout, shape)
    return into.shared(node, inputs, [made], [layout], [shape], False)


@rule("ScatterNd UnsortedSegmentSum")
def scatter(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    has_coordinates = node.kind == "ScatterNd"
    at = int(not has_coordinates)
    indices, updates = inputs[at], inputs[1 - at]
    if not updates.split or updates.recompute or not _counts_rows(into, node.inputs[at]):
        return None
    points, depth = _points(indices, has_coordinates)
    shape = (*folding.elements(inputs[2]).flat, *(() if has_coordinates else updates.shape[len(points) :]))
    if updates.split.axis >= len(points) or not (rows := into.split_along(0, shape[0])):
        return None
    whole = into.whole(inputs[2])
    given = list(inputs)
    given[at] = Value(into.to(indices, updates.split), updates.split, indices.sizes)
    length = into.item(whole, 0) if has_coordinates else whole
    shifted, strays = _shifted(into, given[at].tensor, length, depth if has_coordinates else None)
    if has_coordinates:
        local = [shifted, updates.tensor, into.local_shape(whole, len(shape), 0)]
    else:
        local = [updates.tensor, shifted, into.item(into.local_shape(into.op("Pack", [whole]), 1, 0), 0)]
    made = _local_unless(into, node, strays, local, given, rows, shape)
    return into.shared(node, inputs, [made], [rows], [shape], False)


def _counts_rows(into: Partitioner, indices: Tensor) -> bool:
    """Whether the indices are built on a range over the rows. A wrong answer only costs time."""
    seen, pending = set(), [indices]
    while pending and indices.dtype in (tf.int32, tf.int64):
        if (node := pending.pop().node) in seen:
            continue
        seen.add(node)
        if node.kind == "Range" and into.split_along(0, folding.elements(into.inputs_of(node)[1]).item()):
            return True
        pending += node.inputs if node.kind in _KEEP_THE_ROW else ()
    return False


def _points(indices: Value, has_coordinates: bool) -> tuple[Sizes, int]:
    """The shape in which the indices lie, and how many axes each one indexes."""
    depth = indices.shape[-1] if has_coordinates else 1
    if not (isinstance(depth, int) and depth):
        raise UnknownError
    return indices.shape[: indices.rank - has_coordinates], depth


def _layout(into: Partitioner, points: Sizes, indices: Value) -> Split:
    layout = indices.split or (into.split_along(0, points[0]) if points else None)
    if not (layout and layout.axis < len(points)):
        raise UnknownError
    return layout


def _shifted(into: Partitioner, indices: Tensor, length: Tensor, depth: int | None) -> tuple[Tensor, Tensor]:
    """The indices into this worker's part of an axis, and whether any worker's point outside its own."""
    begin, count, total = (into.cast(into.place[name], indices.dtype) for name in ("begin", "count", "total"))
    row = into.op("FloorDiv", into.cast(length, indices.dtype), total)
    start = into.op("Mul", begin, row)
    shifted = into.op("Sub", indices, into.op("Mul", start, [1, *[0] * (depth - 1)]) if depth else start)
    first = into.op("GatherV2", shifted, 0, -1) if depth else shifted
    is_past = into.op("GreaterEqual", first, into.op("Mul", count, row))
    is_outside = into.op("Reshape", into.op("LogicalOr", into.op("Less", first, 0), is_past), [-1])
    return shifted, into.all_reduce(into.op("Any", is_outside, 0), ())


def _local_unless(
    into: Partitioner,
    node: Node,
    strays: Tensor,
    local: list[Tensor],
    given: list[Value],
    layout: Split,
    shape: Sizes,
) -> Tensor:
    """The op on the `local` inputs. If an index `strays`, this worker's share of the op on whole ones."""
    with into.inside(fast := Function()):
        fast.outputs = into.copy(node, local).outputs
    slow = Function()
    # Rows are gathered inside the branch, and all else before it.
    wholes = [
        Value(each.tensor, each.layout, each.sizes, home=slow)
        if each.split
        else Value(into.whole(each), WHOLE, each.sizes)
        for each in given
    ]
    with into.inside(slow):
        result = into.copy(node, [into.whole(each) for each in wholes]).outputs[0]
        slow.outputs = [into.to(Value(result, WHOLE, shape), layout)]
        messages.schedule(into, into.transport, into.sent)
    choice = into.node("If", strays, share_captures([slow, fast]), Tout=[result.dtype])
    choice.called, choice.origin = {"then_branch": [slow], "else_branch": [fast]}, node.origin
    return choice.outputs[0]
