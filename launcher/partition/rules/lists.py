"""Tensor lists and optionals, in which loops and branches keep values for their gradients."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.partition import folding, sizes
from launcher.partition.graph import Node, Tensor
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.layouts import LEAD, WHOLE, Layout, Value


def summary(value: Value, other: Value | None = None) -> tuple[Any, Any]:
    """The sizes and elements that hold for both values, in any iteration of a loop."""
    other = other or value
    shape = known = None
    if value.sizes is not None and other.sizes is not None and value.rank == other.rank:
        shape = tuple(map(sizes.pattern, value.sizes, other.sizes))
    if value.known is not None and other.known is not None and value.known.shape == other.known.shape:
        known = folding.array(np.frompyfunc(sizes.pattern, 2, 1)(value.known, other.known))
    return shape, known


def instance(tensor: Tensor, layout: Layout, shape: Any, known: Any) -> Value:
    """A value with a summary's sizes and elements, and new symbols for those that vary."""
    if tensor.dtype != tf.variant:
        shape = shape and tuple(map(sizes.instance, shape))
        known = None if known is None else folding.array(np.frompyfunc(sizes.instance, 1, 1)(known))
    return Value(tensor, layout, shape, known)


def like(into: Partitioner, value: Value, model: Value) -> Tensor:
    """The value, or an empty list for such elements, in the model's layout."""
    if value.blank and model.split:
        with into.inside(value.tensor.node.function):
            return value.blank(model)
    return into.to(value, model.layout)


@rule("EmptyTensorList TensorListReserve OptionalNone", always=True)
def empty(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value]:
    (value,) = into.replicate(node, inputs, [None])
    is_list = node.kind != "OptionalNone" and node.attr("element_dtype") != tf.variant.as_datatype_enum
    if is_list and inputs[0].known is not None and inputs[0].known.ndim == 1:
        value.sizes = tuple(sizes.pattern(sizes.fresh() if each == -1 else each) for each in inputs[0].known)

    def blank(model: Value) -> Tensor:
        if not is_list:
            return value.tensor
        assert model.split
        # Not the model's own lengths: later elements may have others.
        shape = into.local_shape(into.whole(inputs[0]), model.rank, model.split.axis)
        return into.copy(node, [shape, *map(into.whole, inputs[1:])]).outputs[0]

    value.blank = blank
    return [value]


@rule("TensorListSetItem TensorListPushBack", always=True)
def put(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    held, item = inputs[0], inputs[-1]
    if LEAD in (held.layout, item.layout) and not (held.layout is not LEAD and item.tensor.is_numeric):
        return None
    layout: Layout | None = held.layout
    if held.blank:
        layout = _kept_as(into, item)
    elif held.split and item.split and item.split.axis == held.split.axis:
        layout = held.split.common(item.split)
    elif held.split and not (item.blank or into.can_split(item.sizes, held.split)):
        layout = None
    if not layout:
        return None
    model = Value(item.tensor, layout, item.sizes)
    local = [like(into, held, model), *map(into.whole, inputs[1:-1]), like(into, item, model)]
    # Elements that were never set read as zeros.
    shape, known = summary(item, item if held.blank else held)
    return [Value(into.copy(node, local).outputs[0], layout, shape, known if "Push" in node.kind else None)]


@rule("TensorListGetItem TensorListPopBack", always=True)
def get(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    held = inputs[0]
    if held.layout is LEAD:
        return None
    is_nested = node.outputs[-1].dtype == tf.variant
    shape = _element_shape(into, held, inputs[-1]) if held.split and not is_nested else into.whole(inputs[-1])
    *rest, item = into.copy(node, [held.tensor, *map(into.whole, inputs[1:-1]), shape]).outputs
    return [*(_same(held, each) for each in rest), instance(item, held.layout, held.sizes, held.known)]


@rule("TensorListFromTensor", always=True)
def unstack(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    value = inputs[0]
    if not value.tensor.is_numeric:
        return None
    shape = tuple(map(sizes.pattern, value.shape[1:]))
    if not (value.split and value.split.axis and into.splits_lists):
        return into.replicate(node, inputs, [shape])
    layout = value.split.at(value.split.axis - 1)
    local = into.local_shape(into.whole(inputs[1]), len(shape), layout.axis)
    made = into.copy(node, [value.tensor, local]).outputs
    return into.shared(node, inputs, made, [layout], [shape])


@rule("TensorListStack TensorListGather", always=True)
def stack(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    held = inputs[0]
    if held.layout is LEAD:
        return None
    shape = (sizes.fresh(), *map(sizes.instance, held.shape))
    if not held.split:
        return into.replicate(node, inputs, [shape])
    local = [held.tensor, *map(into.whole, inputs[1:-1]), _element_shape(into, held, inputs[-1])]
    layout = held.split.at(held.split.axis + 1)
    return into.shared(node, inputs, into.copy(node, local).outputs, [layout], [shape])


@rule("TensorListLength OptionalHasValue TensorListElementShape")
def describe(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    if not (split := inputs[0].split):
        return None
    result = into.copy(node, [inputs[0].tensor]).outputs[0]
    if node.kind != "TensorListElementShape":
        return [Value(result, WHOLE, ())]
    return [Value(into.whole_shape(result, inputs[0].rank, split.axis), WHOLE, (inputs[0].rank,))]


@rule("ZerosLike TensorListResize AddN", always=True)
def keep_layout(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    lists = [each for each in inputs if each.tensor.dtype == tf.variant]
    if not lists or any(each.layout is LEAD for each in lists):
        return None
    model = next((each for each in lists if each.split), lists[0])
    if any(each.layout != model.layout and not each.blank for each in lists):
        return None

    def made_like(wanted: Value) -> Tensor:
        local = [like(into, each, wanted) if each in lists else into.whole(each) for each in inputs]
        return into.copy(node, local).outputs[0]

    has_one_shape = all(each.blank or each.sizes == model.sizes or model.split for each in lists)
    blank = made_like if all(each.blank for each in lists) else None
    return [Value(made_like(model), model.layout, model.sizes if has_one_shape else None, blank=blank)]


@rule("OptionalFromValue", always=True)
def wrap(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    if len(inputs) != 1 or (inputs[0].layout is LEAD and not inputs[0].tensor.is_numeric):
        return None
    layout = _kept_as(into, inputs[0])
    return [Value(into.copy(node, [into.to(inputs[0], layout)]).outputs[0], layout, *summary(inputs[0]))]


@rule("OptionalGetValue", always=True)
def unwrap(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    held = inputs[0]
    if len(node.outputs) != 1 or held.layout is LEAD:
        return None
    made = into.copy(node, [held.tensor], output_shapes=[None]).outputs[0]
    return [instance(made, held.layout, held.sizes, held.known)]


def _kept_as(into: Partitioner, item: Value) -> Layout:
    return item.split if item.split and into.splits_lists else WHOLE


def _same(value: Value, tensor: Tensor) -> Value:
    return dataclasses.replace(value, tensor=tensor, forms={}, recompute=None, blank=None, home=None)


def _element_shape(into: Partitioner, model: Value, given: Value) -> Tensor:
    """A worker's shape of a list's elements, from what is known of them and the op's own input."""
    assert model.split
    axis, dtype = model.split.axis, given.tensor.dtype
    lengths = [-1 if at == axis or not isinstance(each, int) else each for at, each in enumerate(model.shape)]
    fixed = into.constant(lengths, dtype)
    if model.split.outer and model.split.inner:
        rows = into.op("Mul", into.cast(into.place["count"], dtype), model.split.outer * model.split.inner)
        fixed = into.op("SelectV2", into.constant(np.arange(model.rank) == axis, tf.bool), rows, fixed)
    # A scalar -1, for an unknown rank, is broadcast.
    return into.op("Maximum", fixed, into.local_shape(into.whole(given), model.rank, axis))
