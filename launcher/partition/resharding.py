"""Ops that convert a value between layouts, and a shape between the whole tensor's and a worker's."""

from typing import Any

import numpy as np
import tensorflow as tf

from launcher.partition import sizes
from launcher.partition.graph import Builder, Function, Node, Tensor, UnsupportedError
from launcher.partition.layouts import LEAD, PARTIAL, WHOLE, Layout, Split, Value
from launcher.partition.sizes import Size, Sizes

# The step's first argument. A worker has the rows from `begin` to `end`; `group` is for the transport.
PLACE = ("begin", "end", "total", "rank", "workers", "group")


class SplitListError(UnsupportedError):
    """An op needs all of a list or an optional, and each worker has only its rows of the elements."""


class Sum(Node):
    """Stands for an all-reduce until sums are put into messages."""

    count: int | None = None  # of elements
    is_exact: bool = False  # It is an all-gather, so it may not be rounded.


class Resharder(Builder):
    def __init__(self, function: Function, rows: Size) -> None:
        super().__init__(function)
        self.top, self.rows = function, rows
        function.arguments.append(place := function.new_argument(tf.int32, (len(PLACE),)))
        self.place = dict(zip(PLACE, self.node("Unpack", place, num=len(PLACE)).outputs, strict=True))
        self.place["count"] = self.op("Sub", self.place["end"], self.place["begin"])
        self._scales: dict[tuple[str, int, int, Any], Tensor] = {}

    def whole(self, value: Value) -> Tensor:
        return self.to(value, WHOLE)

    def to(self, value: Value, layout: Layout) -> Tensor:
        """The value's tensor in this layout. For a Split, the axis must have the length that it implies."""
        own = value.split
        if value.layout == layout or (own and isinstance(layout, Split) and own.common(layout)):
            return value.tensor
        if layout not in value.forms:
            with self.inside(value.home or value.tensor.node.function):
                value.forms[layout] = self._convert(value, layout)
        return value.forms[layout]

    def split_if_rows(self, value: Value) -> Value:
        """Splits a whole tensor that is as long as the batch, so that the ops after it share their work."""
        if not (value.sizes and value.sizes[0] == self.rows and value.tensor.is_numeric):
            return value
        part = self.to(value, Split(0))
        return Value(
            part, Split(0), value.sizes, value.known, lambda: self.whole(value), culprit=value.culprit
        )

    def can_split(self, shape: Sizes | None, split: Split) -> bool:
        if shape is None or split.axis >= len(shape):
            return False
        left = sizes.quotient(shape[split.axis], self.rows * (split.outer or 1) * (split.inner or 1))
        return left == 1 or (left is not None and None in split)

    def split_along(self, axis: int, length: Size) -> Split | None:
        """The plainest layout of an axis, if its length is a multiple of the rows."""
        inner = sizes.quotient(length, self.rows)
        return Split(axis, 1, sizes.static(inner)) if inner else None

    def length(self, split: Split) -> Size:
        return self.rows * (split.outer or sizes.fresh()) * (split.inner or sizes.fresh())

    def local_shape(self, shape: Tensor, rank: int, axis: int) -> Tensor:
        """A worker's shape, from the whole tensor's. A length of -1 stays -1."""
        return self._rescale(shape, rank, axis, "total", "count")

    def whole_shape(self, shape: Tensor, rank: int, axis: int) -> Tensor:
        return self._rescale(shape, rank, axis, "count", "total")

    def shape_of(self, value: Value, dtype: Any = tf.int32) -> Tensor:
        """The whole tensor's shape. A split value needs no message for it."""
        if value.sizes is not None and all(isinstance(each, int) for each in value.sizes):
            return self.constant(value.sizes, dtype)
        shape = self.op("Shape", self.whole(value) if value.layout is LEAD else value.tensor, out_type=dtype)
        return self.whole_shape(shape, value.rank, value.split.axis) if value.split else shape

    def take_or_broadcast(self, value: Value, split: Split, partner: Value) -> Tensor:
        """A worker's rows of an axis that turns out to have either length 1 or the partner's length."""
        assert partner.split
        length = self.item(self.shape_of(value), split.axis)
        positions = self._positions(split, self.item(self.shape_of(partner), partner.split.axis))
        positions = self.op("Mul", positions, self.cast(self.op("NotEqual", length, 1), tf.int32))
        return self.op("GatherV2", self.whole(value), positions, split.axis)

    def require_length(self, length: Tensor, split: Split) -> None:
        """Asserts that an axis fits the batch. Shards may fit each other where whole tensors would not."""
        length = self.cast(length, tf.int32)
        unit = self.op("Mul", self.place["total"], (split.outer or 1) * (split.inner or 1))
        left = self.op("FloorMod" if None in split else "Sub", length, unit)
        text = self.constant(b"Incompatible shapes: an axis's length, and the batch's", tf.string)
        check = self.node("Assert", self.op("Equal", left, 0), [text, length, self.place["total"]])
        self.controls = [*self.controls, check]

    def all_reduce(self, tensor: Tensor, shape: Sizes | None, is_exact: bool = False) -> Tensor:
        node = Sum(self.function, self.scope, "Sum", [self.function.capture(tensor)], [tensor.dtype], {})
        node.count, node.is_exact = None if shape is None else sizes.static(sizes.product(shape)), is_exact
        node.outputs[0].shape = None if shape is None else tuple(map(sizes.static, shape))
        return node.outputs[0]

    def of_each_worker(self, tensor: Tensor, shape: Sizes) -> Tensor:
        """The workers' tensors, stacked."""
        before, after = self.place["rank"], self.op("Sub", self.place["workers"], self.place["rank"])
        paddings = self._paddings(len(shape) + 1, 0, before, self.op("Sub", after, 1))
        padded = self._padded(self.op("ExpandDims", tensor, 0), paddings)
        return self.all_reduce(padded, (sizes.fresh(), *shape), is_exact=True)

    def _convert(self, value: Value, layout: Layout) -> Tensor:
        if layout is WHOLE and value.recompute:
            return value.recompute()
        if not value.tensor.is_numeric:
            raise (UnsupportedError if value.layout is LEAD else SplitListError)(
                f"{value.tensor.node.name} makes a {value.tensor.dtype.name} that cannot be sent"
            )
        if isinstance(layout, Split):
            return self._take(value, layout)
        if layout is PARTIAL:
            whole = self.whole(value)
            return self.op("SelectV2", self.op("Equal", self.place["rank"], 0), whole, 0)
        if value.split:
            return self._all_gather(value, value.split)
        if value.layout is LEAD:
            return self._broadcast(value.tensor, value.sizes)
        return self.all_reduce(value.tensor, value.sizes)

    def _take(self, value: Value, split: Split) -> Tensor:
        whole, length = self.whole(value), self.item(self.shape_of(value), split.axis)
        if not self.can_split(value.sizes, split):
            self.require_length(length, split)
        if split[1:] != (1, 1):
            return self.op("GatherV2", whole, self._positions(split, length), split.axis)
        at_axis = np.arange(value.rank) == split.axis
        begin = self.op("Mul", self.place["begin"], at_axis)
        size = self.op("SelectV2", self.constant(at_axis, tf.bool), self.place["count"], -1)
        return self.op("Slice", whole, begin, size)

    def _all_gather(self, value: Value, split: Split) -> Tensor:
        shape = self.shape_of(value)
        outer, inner = self._blocks(split, self.item(shape, split.axis))
        before = self.op("Mul", outer, self.op("Prod", self.part(shape, 0, split.axis), 0))
        after = self.op("Mul", inner, self.op("Prod", self.part(shape, split.axis + 1, value.rank), 0))
        rows = self.op("Reshape", value.tensor, self.op("Pack", [before, self.place["count"], after]))
        later = self.op("Sub", self.place["total"], self.place["end"])
        padded = self._padded(rows, self._paddings(3, 1, self.place["begin"], later))
        return self.all_reduce(self.op("Reshape", padded, shape), value.sizes, is_exact=True)

    def _broadcast(self, tensor: Tensor, shape: Sizes | None) -> Tensor:
        """The lead's tensor, on all workers. The others have a scalar zero in its place, so a sum does it."""

        def from_lead(kind: str, of_result: Sizes) -> Tensor:
            (node := self.node(kind, tensor)).is_lead_only = True
            return node.outputs[0] if not of_result else self._broadcast(node.outputs[0], of_result)

        if shape is None:
            rank = self.all_reduce(from_lead("Rank", ()), ())
            lengths = self.op("BroadcastTo", from_lead("Shape", ()), self.op("Pack", [rank]))
            lengths = self.all_reduce(lengths, (sizes.fresh(),))
        elif all(isinstance(each, int) for each in shape):
            lengths = self.constant(shape)
        else:
            lengths = from_lead("Shape", (len(shape),))
        return self.all_reduce(self.op("BroadcastTo", tensor, lengths), shape, is_exact=True)

    def _blocks(self, split: Split, length: Tensor) -> tuple[Tensor, Tensor]:
        """The split's `outer` and `inner` as tensors, given the whole axis's length."""
        other = self.op("FloorDiv", length, self.op("Mul", self.place["total"], split.outer or split.inner))
        return (self.constant(split.outer), other) if split.outer else (other, self.constant(split.inner))

    def _positions(self, split: Split, length: Tensor) -> Tensor:
        outer, inner = self._blocks(split, length)
        begin, end, total = (self.op("Mul", self.place[name], inner) for name in PLACE[:3])
        starts = self.op("ExpandDims", self.op("Mul", self.op("Range", 0, outer, 1), total), 1)
        return self.op("Reshape", self.op("AddV2", starts, self.op("Range", begin, end, 1)), [-1])

    def _padded(self, tensor: Tensor, paddings: Tensor) -> Tensor:
        return self.op("PadV2", tensor, paddings, self.neutral(tensor.dtype))

    def _paddings(self, rank: int, axis: int, before: Tensor, after: Tensor) -> Tensor:
        return self.op("Mul", self.op("Pack", [before, after]), (np.arange(rank) == axis)[:, None])

    def _rescale(self, shape: Tensor, rank: int, axis: int, old: str, new: str) -> Tensor:
        for name in (old, new):
            if (key := (name, rank, axis, shape.dtype)) not in self._scales:
                with self.inside(self.top, "Rows"):  # The capital keeps the report from seeing a layer.
                    at_axis = self.constant(np.arange(rank) == axis, tf.bool)
                    scale = self.op("SelectV2", at_axis, self.place[name], 1)
                    self._scales[key] = self.cast(scale, shape.dtype)
        divisor, factor = (self._scales[name, rank, axis, shape.dtype] for name in (old, new))
        return self.op("Maximum", self.op("Mul", self.op("FloorDiv", shape, divisor), factor), -1)
