"""Reading from the graph whether a loss is a mean or a sum over the rows of a batch.

A worker's mean counts by its share of the rows, and its sum counts in full. Keras doesn't say which a custom
`train_step` or an `add_loss` has made. The number of rows is unknown in the graph, so a tensor whose
shape is known has none left.
"""

from collections.abc import Callable, Container
from typing import Any

import tensorflow as tf

_KEEP_VALUES = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "CheckNumerics"}
_ADD = {"Add", "AddV2", "AddN", "Sub", "Neg", "Pack"}
_DIVIDE = {"RealDiv", "Div", "DivNoNan"}
Terms = list[tuple[Any, bool]]  # each with whether it is a sum


class NotLinearError(Exception):
    """No weighting of the workers' values gives the whole batch's, as with a ratio of two sums."""


class Reductions:
    def __init__(self, is_local: Callable[[Any], bool], known_means: Container[str]) -> None:
        self._is_local, self._known_means = is_local, known_means

    def sums(self, total: Any) -> list[Any]:
        """The terms of `total` that are sums over rows. All the rest of it are means, or common to all."""
        return list({term.name: term for term, is_sum in self._terms(total) if is_sum}.values())

    def _terms(self, tensor: Any) -> Terms:
        if tensor.name in self._known_means or self._is_fixed(tensor):
            return [(tensor, False)]
        if self._counts_rows(tensor):
            return [(tensor, True)]
        kind, inputs = tensor.op.type, list(tensor.op.inputs)
        if kind in ("Sum", "Mean", "L2Loss") and not inputs[0].shape.is_fully_defined():
            return [(tensor, kind != "Mean")]
        if kind in _KEEP_VALUES or kind in ("Sum", "Mean"):
            return self._terms(inputs[0])
        if kind == "IdentityN":
            return self._terms(inputs[tensor.value_index])
        if kind in _ADD:
            return [term for each in inputs for term in self._terms(each)]
        orders = [inputs, inputs[::-1]] if kind == "Mul" else [inputs] if kind in _DIVIDE else []
        for value, factor in orders:
            if self._is_fixed(factor):
                return self._terms(value)
        for value, factor in orders:
            # A sum divided by the number of rows is a mean, and the other way round.
            if self._counts_rows(factor) and all(
                is_sum != (kind == "Mul") for _, is_sum in self._terms(value)
            ):
                return [(tensor, kind == "Mul")]
        raise NotLinearError(tensor.op.name)

    def _is_fixed(self, tensor: Any) -> bool:
        return self._power_of_rows(tensor) == 0

    def _counts_rows(self, tensor: Any) -> bool:
        return self._power_of_rows(tensor) == 1

    def _power_of_rows(self, tensor: Any) -> int | None:
        """For a tensor that depends on shapes at most. None for one that depends on the rows' values."""
        if not self._is_local(tensor):
            return 0
        kind, inputs = tensor.op.type, list(tensor.op.inputs)
        if kind in ("Size", "Shape"):
            return int(kind == "Size" or not inputs[0].shape[:1].is_fully_defined())
        if kind == "StridedSlice" and inputs[0].op.type == "Shape":
            begin = tf.get_static_value(inputs[1])
            return None if begin is None else self._power_of_rows(inputs[0]) if begin[0] == 0 else 0
        if kind in _KEEP_VALUES or kind == "Prod":
            return self._power_of_rows(inputs[0])
        if kind not in ("Mul", "Pack", *_DIVIDE):
            return None
        powers = [power for each in inputs if (power := self._power_of_rows(each)) is not None]
        if len(powers) < len(inputs):
            return None
        return powers[0] - powers[1] if kind in _DIVIDE else sum(powers)
