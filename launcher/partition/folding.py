"""Constant folding of arithmetic on shapes, so that rules know what a Reshape or a Sum is given."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.partition import sizes
from launcher.partition.graph import Node
from launcher.partition.layouts import UnknownError, Value
from launcher.partition.sizes import Size, Symbolic

_MOST_ELEMENTS = 32
_TYPES = (tf.int32, tf.int64, tf.bool)


def fold(node: Node, inputs: list[Value]) -> list[Any] | None:
    """An array of Sizes for each of the op's outputs, or None if they cannot be folded."""
    if not (node.outputs and node.outputs[0].dtype in _TYPES):
        return None
    with contextlib.suppress(UnknownError, ValueError, IndexError, ZeroDivisionError):
        if node.kind in _OF_SHAPES and all(each.tensor.dtype != tf.variant for each in inputs):
            return [array(_OF_SHAPES[node.kind](each.shape)) for each in inputs]
        if node.kind in _OF_VALUES:
            found = _OF_VALUES[node.kind](node, *map(elements, inputs))
            results = list(map(array, found if isinstance(found, list) else [found]))
            return results if all(_fits(each, node.outputs[0].dtype) for each in results) else None
    return None


def _fits(values: Any, dtype: Any) -> bool:
    """Whether the values are few and fit the type. TensorFlow's integers wrap around, unlike Python's."""
    limit = 1 << (8 * dtype.size - 1)
    is_inside = all(-limit <= (sizes.static(each) or 0) < limit for each in values.flat)
    return values.size <= _MOST_ELEMENTS and is_inside


def elements(value: Value) -> Any:
    """The elements of a small integer tensor, with a new symbol for each unknown one."""
    if value.known is None:
        count = sizes.product(value.shape)
        if not (isinstance(count, int) and count <= _MOST_ELEMENTS and value.tensor.dtype in _TYPES):
            raise UnknownError
        value.known = array([sizes.fresh() for _ in range(count)]).reshape(value.shape)
    return value.known


def array(values: Any) -> Any:
    plain = np.frompyfunc(lambda each: each if isinstance(each, Symbolic) else int(each), 1, 1)
    return np.asarray(plain(np.asarray(values, object)), object)


def index_of(node: Node, begin: list[Any], end: list[Any], strides: list[Any]) -> list[Any]:
    """A StridedSlice's index, as NumPy takes it."""
    index: list[Any] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        masks = {name for name in _MASKS if node.attr(f"{name}_mask", 0) >> at & 1}
        if masks & {"ellipsis", "new_axis"}:
            index.append(... if "ellipsis" in masks else None)
        elif "shrink_axis" in masks:
            index.append(start)
        else:
            index.append(slice(None if "begin" in masks else start, None if "end" in masks else stop, step))
    return index


def _ints(values: Any) -> Any:
    if any(isinstance(each, Symbolic) for each in values.flat):
        raise UnknownError
    return values.astype(np.int64)


def _constant(node: Node) -> Any:
    proto = node.attrs["value"].tensor
    if np.prod([each.size for each in proto.tensor_shape.dim]) > _MOST_ELEMENTS:
        raise UnknownError
    return tf.make_ndarray(proto)


def _each(
    function: Callable[[Any, Any], Size | None], of_ints: Callable[[int, int], Any]
) -> Callable[..., Any]:
    def one(left: Size, right: Size) -> Size:
        if isinstance(left, int) and isinstance(right, int):
            return int(of_ints(left, right))
        return sizes.fresh() if (found := function(left, right)) is None else found

    return lambda _, left, right: np.frompyfunc(one, 2, 1)(left, right)


def _maximum(left: Size, right: Size) -> Size | None:
    factor = sizes.static(sizes.quotient(left, sizes.ROWS))
    return left if left == right or (factor and factor > 0 and right in (0, 1)) else None


def _stitch(_: Node, *given: Any) -> Any:
    pairs = zip(given[: len(given) // 2], given[len(given) // 2 :], strict=True)
    found = {
        at: each for indices, data in pairs for at, each in zip(_ints(indices).flat, data.flat, strict=True)
    }
    if sorted(found) != list(range(len(found))):
        raise UnknownError
    return array([found[at] for at in range(len(found))])


def _offsets(_: Node, axis: Any, *shapes: Any) -> list[Any]:
    offsets = [np.zeros_like(shape) for shape in shapes]
    for at, offset in enumerate(offsets):
        offset[_ints(axis)] = sizes.total(shape[_ints(axis)] for shape in shapes[:at])
    return offsets


def _slice(_: Node, values: Any, begin: Any, size: Any) -> Any:
    pairs = zip(_ints(begin), _ints(size), strict=True)
    return values[tuple(slice(start, None if count < 0 else start + count) for start, count in pairs)]


def _split(_: Node, values: Any, lengths: Any, axis: Any) -> list[Any]:
    if (_ints(lengths) < 0).any():
        raise UnknownError
    return np.split(values, np.cumsum(_ints(lengths))[:-1], _ints(axis).item())


def _widths(widths: Any) -> Any:
    if _ints(widths).sum() > _MOST_ELEMENTS:
        raise UnknownError
    return _ints(widths)


def _small(shape: Any) -> tuple[int, ...]:
    if _ints(shape).prod() > _MOST_ELEMENTS:
        raise UnknownError
    return tuple(_ints(shape))


def _range(_: Node, *given: Any) -> Any:
    if len(found := range(*map(_ints, given))) > _MOST_ELEMENTS:
        raise UnknownError
    return array(found)


def _cast(node: Node, values: Any) -> Any:
    return _ints(values) != 0 if node.outputs[0].dtype == tf.bool else values


def _gather(node: Node, values: Any, indices: Any, axis: Any) -> Any:
    if node.attr("batch_dims"):
        raise UnknownError
    return np.take(values, _ints(indices), _ints(axis))


def _broadcast_axes(_: Node, *shapes: Any) -> list[Any]:
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
    if any(isinstance(each, Symbolic) and not _maximum(each, 1) for shape in padded for each in shape):
        raise UnknownError
    if padded[0] == padded[1] and len(shapes[0]) == len(shapes[1]):
        return [array([]), array([])]
    return [array([axis for axis, size in enumerate(shape) if size == 1]) for shape in padded]


_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
_OF_SHAPES: dict[str, Callable[[Any], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": sizes.product,
    "Rank": len,
}
_OF_VALUES: dict[str, Callable[..., Any]] = {
    "Const": _constant,
    "Cast": _cast,
    "Pack": lambda node, *parts: np.stack(parts, node.attr("axis", 0)),
    "Unpack": lambda node, values: list(np.moveaxis(values, node.attr("axis", 0), 0)),
    "ConcatV2": lambda _, *parts: np.concatenate(parts[:-1], _ints(parts[-1])),
    "ConcatOffset": _offsets,
    "Reshape": lambda _, values, shape: values.reshape(_ints(shape)),
    "ExpandDims": lambda _, values, axis: np.expand_dims(values, _ints(axis).item()),
    "Squeeze": lambda node, values: np.squeeze(values, tuple(node.attr("squeeze_dims")) or None),
    "Transpose": lambda _, values, order: values.transpose(_ints(order)),
    "Slice": _slice,
    "StridedSlice": lambda node, values, *rest: values[
        tuple(index_of(node, *(list(_ints(each)) for each in rest)))
    ],
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "Fill": lambda _, shape, value: np.full(_small(shape), value, object),
    "ZerosLike": lambda _, values: np.zeros_like(values),
    "OnesLike": lambda _, values: np.ones_like(values),
    "Tile": lambda _, values, times: np.tile(values, _small(times)),
    "SplitV": _split,
    "PadV2": lambda _, values, widths, value: np.pad(
        values, _widths(widths), constant_values=_ints(value).item()
    ),
    "Range": _range,
    "InvertPermutation": lambda _, order: np.argsort(_ints(order)),
    "Prod": lambda node, values, axes: np.prod(
        values, tuple(_ints(axes).flat), keepdims=node.attr("keep_dims")
    ),
    "BroadcastGradientArgs": _broadcast_axes,
    "SelectV2": lambda _, condition, left, right: np.where(_ints(condition), left, right),
    "Mul": _each(operator.mul, operator.mul),
    "AddV2": _each(lambda left, right: sizes.total([left, right]), operator.add),
    "Sub": _each(lambda left, right: sizes.total([left, right * -1]), operator.sub),
    "FloorDiv": _each(sizes.quotient, operator.floordiv),
    "FloorMod": _each(lambda *_: None, operator.mod),
    "Maximum": _each(_maximum, max),
    "Minimum": _each(lambda left, right: left if left == right else None, min),
    "Less": _each(lambda *_: None, operator.lt),
    "GreaterEqual": _each(lambda *_: None, operator.ge),
    "Equal": _each(lambda left, right: 1 if left == right else None, operator.eq),
}
