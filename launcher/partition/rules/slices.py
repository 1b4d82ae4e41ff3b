"""Ops that cut, join and pad."""

from typing import Any

from launcher.partition import folding, sizes
from launcher.partition.graph import Node
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.labels import Axes, Labels, axes, labelled
from launcher.partition.layouts import Split, Value
from launcher.partition.sizes import Size, Sizes


@labelled("Pack")
def stack(node: Node, inputs: list[Value]) -> Labels:
    every = axes(inputs[0].rank)
    axis = node.attr("axis", 0) % (len(every) + 1)
    return Labels([every] * len(inputs), [[*every[:axis], None, *every[axis:]]])


@labelled("Unpack")
def unstack(node: Node, inputs: list[Value]) -> Labels:
    every = axes(inputs[0].rank, [node.attr("axis", 0) % inputs[0].rank])
    return Labels([every], [[each for each in every if each is not None]] * len(node.outputs))


@rule("ConcatV2")
def join_batches(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Concatenates batches, such as real and generated images. Each worker joins its own rows of each."""
    *parts, given = inputs
    (axis,) = given.axes(parts[0].rank)
    splits = sorted((each for each in parts if each.split), key=lambda each: each.recompute is not None)
    if not (splits and (first := splits[0].split) and first.axis == axis and first.inner):
        return None
    counts = [sizes.static(sizes.quotient(each.shape[axis], into.rows * first.inner)) for each in parts]
    if not all(counts):
        return None
    local = [
        into.to(each, Split(axis, count, first.inner)) for each, count in zip(parts, counts, strict=True)
    ]
    layout = Split(axis, sum(filter(None, counts)), first.inner)
    made = into.copy(node, [*local, into.whole(given)]).outputs
    return into.shared(node, inputs, made, [layout], [_with(parts[0].shape, axis, into.length(layout))])


@labelled("ConcatV2")
def concatenate(node: Node, inputs: list[Value]) -> Labels:
    every = axes(inputs[0].rank, inputs[-1].axes(inputs[0].rank))
    return Labels([every] * (len(inputs) - 1), [every])


@rule("Split")
def split_batches(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, count = inputs[1], len(node.outputs)
    split = value.split
    if not (split and [split.axis] == inputs[0].axes(value.rank) and split.outer) or split.outer % count:
        return None
    layout = split._replace(outer=split.outer // count)
    made = into.copy(node, [into.whole(inputs[0]), value.tensor]).outputs
    shape = _with(value.shape, split.axis, into.length(layout))
    return into.shared(node, inputs, made, [layout] * count, [shape] * count)


@labelled("Split SplitV")
def cut(node: Node, inputs: list[Value]) -> Labels:
    value, axis = (inputs[1], inputs[0]) if node.kind == "Split" else (inputs[0], inputs[2])
    every = axes(value.rank, axis.axes(value.rank))
    return Labels([every if each is value else () for each in inputs], [every] * len(node.outputs))


@rule("Slice")
def slice_(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, starts, counts = inputs[0], *map(folding.elements, inputs[1:])
    shape = tuple(
        sizes.total([length, start * -1]) if count == -1 else count
        for length, start, count in zip(value.shape, starts, counts, strict=True)
    )
    layout = value.split and _blocks(into, value, starts[value.split.axis], shape[value.split.axis])
    if not layout:
        return into.replicate(node, inputs, [shape])
    bounds = [into.local_shape(into.whole(each), value.rank, layout.axis) for each in inputs[1:]]
    return into.shared(node, inputs, into.copy(node, [value.tensor, *bounds]).outputs, [layout], [shape])


@rule("Pad")
def pad_with_batches(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value, paddings = inputs[0], folding.elements(inputs[1])
    if not ((split := value.split) and split.outer and split.inner and any(paddings[split.axis])):
        return None
    added = [
        0 if each == 0 else sizes.static(sizes.quotient(each, into.rows * split.inner))
        for each in paddings[split.axis]
    ]
    if None in added:
        return None
    layout = split._replace(outer=split.outer + sum(filter(None, added)))
    sides = into.node("Unpack", into.whole(inputs[1]), num=2, axis=1).outputs
    local = into.op("Pack", [into.local_shape(each, value.rank, split.axis) for each in sides], axis=1)
    shape = tuple(sizes.total([length, *pair]) for length, pair in zip(value.shape, paddings, strict=True))
    made = into.copy(node, [value.tensor, local]).outputs
    return into.shared(node, inputs, made, [layout], [_with(shape, split.axis, into.length(layout))])


@labelled("Pad PadV2 MirrorPad MirrorPadGrad")
def pad(node: Node, inputs: list[Value]) -> Labels:
    padded = [axis for axis, pair in enumerate(folding.elements(inputs[1])) if list(pair) != [0, 0]]
    return Labels([axes(inputs[0].rank, padded)], [axes(inputs[0].rank, padded)])


@rule("StridedSlice")
def slice_batches(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """`x[:rows]` or `x[rows:]` of batches that lie end to end."""
    value, index = inputs[0], _index(node, inputs[1:])
    is_split_first = value.split and value.split.axis == 0
    if not (is_split_first and len(index) == 1 and isinstance(part := index[0], slice)):
        return None
    start, stop = part.start or 0, value.shape[0] if part.stop is None else part.stop
    layout = _blocks(into, value, start, sizes.total([stop, start * -1])) if part.step == 1 else None
    if not layout or (part.start is None and part.stop is None):
        return None
    bounds = [into.local_shape(into.whole(each), 1, 0) for each in inputs[1:3]]
    made = into.copy(node, [value.tensor, *bounds, into.whole(inputs[3])]).outputs
    return into.shared(node, inputs, made, [layout], [_with(value.shape, 0, into.length(layout))])


@labelled("StridedSlice")
def strided_slice(node: Node, inputs: list[Value]) -> Labels:
    before, after = _kept_axes(_index(node, inputs[1:4]), inputs[0].shape)
    return Labels([before], [after])


@labelled("StridedSliceGrad")
def strided_slice_gradient(node: Node, inputs: list[Value]) -> Labels:
    before, after = _kept_axes(_index(node, inputs[1:4]), tuple(folding.elements(inputs[0])))
    return Labels([(), (), (), (), after], [before], shapes={0: before})


def _index(node: Node, bounds: list[Value]) -> list[Any]:
    return folding.index_of(node, *(list(folding.elements(each)) for each in bounds))


def _kept_axes(index: list[Any], shape: Sizes) -> tuple[Axes, Axes]:
    """The labels before and after a slice. An axis has one if all of it is taken, whatever its length."""
    index = index if ... in index else [*index, ...]
    skipped = len(shape) - sum(each is not None and each is not ... for each in index)
    before: list[int | None] = []
    after: list[int | None] = []
    ellipsis = [slice(None, None, 1)] * skipped
    for part in (each for given in index for each in (ellipsis if given is ... else [given])):
        label = None
        if isinstance(part, slice) and part.start in (None, 0) and part.step == 1:
            # A worker's axis is shorter, and a bound past its end is cut to it.
            label = len(before) if part.stop in (None, shape[len(before)]) else None
        before += [label] * (part is not None)
        after += [label] * (part is None or isinstance(part, slice))
    return before, after


def _blocks(into: Partitioner, value: Value, start: Size, count: Size) -> Split | None:
    """The layout of a stretch of the split axis, if that is made of whole blocks of rows."""
    split = value.split
    assert split
    if start == 0 and count == value.shape[split.axis]:
        return split
    if not (split.outer and split.inner):
        return None
    first, blocks = (
        0 if each == 0 else sizes.static(sizes.quotient(each, into.rows * split.inner))
        for each in (start, count)
    )
    is_inside = first is not None and blocks is not None and 0 <= first < first + blocks <= split.outer
    return split._replace(outer=blocks) if is_inside else None


def _with(shape: Sizes, axis: int, length: Size) -> Sizes:
    return (*shape[:axis], length, *shape[axis + 1 :])
