"""Ops that read a shape, take one, or move axes. Shapes are always the whole tensor's, as in one process."""

import dataclasses

import tensorflow as tf

from launcher.partition import folding, sizes
from launcher.partition.graph import Node
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.labels import Labels, apply, axes, is_never_one, labelled
from launcher.partition.layouts import LEAD, PARTIAL, WHOLE, Layout, Split, UnknownError, Value
from launcher.partition.sizes import Size, Sizes


@rule("Shape ShapeN Size Rank")
def read_shape(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    if any(each.layout is LEAD and not each.tensor.is_numeric for each in inputs):
        return None
    outputs = []
    for value, traced in zip(inputs, node.outputs, strict=True):
        if value.tensor.dtype in (tf.variant, tf.resource):  # Not its elements' shape, but its own.
            shape = into.op("Shape", value.tensor, out_type=traced.dtype)
        else:
            shape = into.shape_of(value, traced.dtype)
        shape = into.op("Prod", shape, 0) if node.kind == "Size" else shape
        outputs.append(Value(into.op("Size", shape) if node.kind == "Rank" else shape, WHOLE, None))
    return outputs


@rule("Const", always=True)
def constant(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value]:
    (value,) = into.replicate(node, inputs)
    return [into.split_if_rows(value) if value.tensor.dtype.is_floating else value]


@rule("Fill BroadcastTo", always=True)
def fill(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Makes a tensor that is as long as the batch in shards, so that the ops after it are split too."""
    at = int(node.kind == "BroadcastTo")
    shape, value = tuple(folding.elements(inputs[at])), inputs[1 - at]
    every = axes(len(shape))
    own = every[len(every) - value.rank :]
    rows = next((axis for axis, length in enumerate(shape[:2]) if length == into.rows), None)
    is_new = rows is not None and (rows not in own or value.shape[own.index(rows)] == 1)
    if (value.split and not value.recompute) or rows is None or not is_new or not value.tensor.is_numeric:
        given = [own, ()] if at else [(), own]
        return apply(into, node, inputs, Labels(given, [every], broadcasts=True, shapes={at: every}))
    local = [into.whole(value), into.local_shape(into.whole(inputs[at]), len(shape), rows)]
    made = into.copy(node, local if at else local[::-1]).outputs
    return into.shared(node, inputs, made, [Split(rows)], [shape])


@rule("Tile", always=True)
def tile(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, times = inputs[0], folding.elements(inputs[1])
    if not value.tensor.is_numeric:
        return None
    shape = tuple(length * count for length, count in zip(value.shape, times, strict=True))
    counts = into.whole(inputs[1])
    if split := value.split:
        outer = split.outer and sizes.static(split.outer * times[split.axis])
        if outer == 0 or not (outer or split.inner):
            return None
        layout, local = split._replace(outer=outer), value.tensor
    elif (axis := _new_rows(into, value.shape, times)) is not None:
        layout, local, counts = Split(axis), into.whole(value), into.local_shape(counts, len(shape), axis)
    else:
        return into.replicate(node, inputs, [shape])
    return into.shared(node, inputs, into.copy(node, [local, counts]).outputs, [layout], [shape])


def _new_rows(into: Partitioner, shape: Sizes, times: Sizes) -> int | None:
    """An axis of length 1 that is repeated for each row."""
    pairs = zip(shape[:2], times, strict=False)
    return next((axis for axis, pair in enumerate(pairs) if pair == (1, into.rows)), None)


@rule("Reshape")
def unbroadcast(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """The gradient of a broadcast sums over axes that only the run can tell, and restores the shape."""
    total = node.inputs[0].node
    if total.kind != "Sum" or (finder := total.inputs[1].node).kind != "BroadcastGradientArgs":
        return None
    summed, reduced = into.inputs_of(total)
    target = into.inputs_of(finder)[total.inputs[1].index]
    shape = tuple(folding.elements(inputs[1]))
    if reduced.known is not None or not summed.split or shape != tuple(folding.elements(target)):
        return None
    axis = summed.split.axis - summed.rank + len(shape)
    layout: Layout = PARTIAL
    lengths = into.whole(inputs[1])
    if axis >= 0 and shape[axis] != 1:
        if not is_never_one(shape[axis]):
            return None
        layout, lengths = summed.split.at(axis), into.local_shape(lengths, len(shape), axis)
        shape = (*shape[:axis], summed.shape[summed.split.axis], *shape[axis + 1 :])
    local = into.copy(total, [summed.tensor, into.whole(reduced)]).outputs[0]
    return into.shared(node, [summed], into.copy(node, [local, lengths]).outputs, [layout], [shape], False)


@rule("Reshape")
def reshape(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, asked = inputs[0], tuple(folding.elements(inputs[1]).flat)
    shape = _resolved(asked, value.sizes)
    layout = value.split and _after_reshape(into.rows, value.shape, value.split, shape)
    if not layout:
        return into.replicate(node, inputs, [shape])
    if isinstance(fixed := asked[layout.axis], int) and fixed >= 0 and not into.can_split(shape, layout):
        into.require_length(into.constant(fixed), layout)
    others = [*shape[: layout.axis], *shape[layout.axis + 1 :]]
    if all(isinstance(each, int) and each > 0 for each in others):
        lengths = into.constant([*others[: layout.axis], -1, *others[layout.axis :]], inputs[1].tensor.dtype)
    else:
        lengths = into.local_shape(into.whole(inputs[1]), len(shape), layout.axis)
    return into.shared(node, inputs, into.copy(node, [value.tensor, lengths]).outputs, [layout], [shape])


def _resolved(asked: Sizes, before: Sizes | None) -> Sizes:
    if -1 not in asked:
        return asked
    rest = sizes.product(each for each in asked if each != -1)
    found = None if before is None else sizes.quotient(sizes.product(before), rest)
    return tuple((sizes.fresh() if found is None else found) if each == -1 else each for each in asked)


def _after_reshape(rows: Size, before: Sizes, split: Split, after: Sizes) -> Split | None:
    """The layout after a reshape: on an axis whose bounds in memory fit the blocks of rows, if any."""
    length = sizes.quotient(before[split.axis], rows * (split.outer or split.inner or 1))
    if length is None:
        length = sizes.fresh()
    blocks = sizes.product(before[: split.axis]) * (split.outer or length)
    row = sizes.product(before[split.axis + 1 :]) * (split.inner or length)
    for axis, size in enumerate(after):
        outer = sizes.quotient(blocks, sizes.product(after[:axis]))
        inner = sizes.quotient(row, sizes.product(after[axis + 1 :]))
        if outer and not inner:
            inner = sizes.quotient(size, rows * outer)
        elif inner and not outer:
            outer = sizes.quotient(size, rows * inner)
        if outer and inner and (sizes.static(outer) or sizes.static(inner)):
            return Split(axis, sizes.static(outer), sizes.static(inner))
    return None


@labelled("Transpose ConjugateTranspose")
def transpose(node: Node, inputs: list[Value]) -> Labels:
    return Labels([axes(inputs[0].rank)], [inputs[1].axes(inputs[0].rank)])


@rule("ExpandDims")
def expand(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    every = axes(inputs[0].rank)
    (axis,) = inputs[1].axes(len(every) + 1)
    outputs = apply(into, node, inputs, Labels([every], [[*every[:axis], None, *every[axis:]]]))
    shape = (*inputs[0].shape[:axis], 1, *inputs[0].shape[axis:])
    return outputs and [dataclasses.replace(outputs[0], sizes=shape)]


@rule("Squeeze")
def squeeze(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """The axes are spelt out, since a worker may have a single row."""
    value = inputs[0]
    gone = [axis % value.rank for axis in node.attr("squeeze_dims")]
    if not gone and not all(each == 1 or is_never_one(each) for each in value.shape):
        raise UnknownError
    gone = gone or [axis for axis, length in enumerate(value.shape) if length == 1]
    kept = [axis for axis in range(value.rank) if axis not in gone]
    shape = tuple(value.shape[axis] for axis in kept)
    if not (value.split and value.split.axis in kept):
        return into.replicate(node, inputs, [shape])
    new = into.copy(node, [value.tensor], squeeze_dims=gone) if gone else into.node("Identity", value.tensor)
    return into.shared(node, inputs, new.outputs, [value.split.at(kept.index(value.split.axis))], [shape])
