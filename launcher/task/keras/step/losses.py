"""A `keras.losses.Loss` on a worker's rows. Needs a wrapped function's `fn` and `_fn_kwargs`."""

from typing import Any

import tensorflow as tf

from launcher.task import hooks
from launcher.task.hooks import Function
from launcher.task.keras.flavours import Flavour
from launcher.task.keras.step.row_wise import is_row_wise
from launcher.task.keras.step.shared import SharedStep, mask_of, weighted


def install(step: SharedStep, flavour: Flavour, model: Any) -> None:
    is_keras_own = all(map(flavour.is_own, (model.train_step, model.test_step, model.compute_loss)))

    @step.around(flavour.keras.losses.Loss, "__call__")
    def call(original: Function, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if loss.reduction in (None, "none") or not step.is_local([y_true, y_pred, sample_weight]):
            return original(loss, y_true, y_pred, sample_weight)
        function, options = getattr(loss, "fn", None), getattr(loss, "_fn_kwargs", {})
        if not (flavour.is_own(loss.call) and is_row_wise(flavour, function, options, y_pred)):
            whole = step.whole((y_true, y_pred, sample_weight))
            with step.aside():
                return step.declare_mean(original(loss, *(whole or (y_true, y_pred, sample_weight))))
        value, by_row = _with_rows(original, loss, y_true, y_pred, sample_weight)
        if loss.reduction == "sum":
            return step.declare_mean(weighted(value, tf.math.divide_no_nan(1.0, step.share)))
        divisor = _divisor(loss.reduction, by_row, [mask_of(y_pred), mask_of(by_row)], sample_weight)
        if divisor is None and (is_keras_own or any(y_true is each for each in step.rows)):
            return step.declare_mean(value)
        divisor = tf.cast(tf.size(by_row), tf.float32) if divisor is None else divisor
        (total,) = step.messages.sum([divisor * step.presence])
        factor = tf.stop_gradient(tf.math.divide_no_nan(divisor, total * step.share))
        return step.declare_mean(weighted(value, factor))


def _with_rows(original: Function, loss: Any, *arguments: Any) -> tuple[Any, Any]:
    """The loss, and what it was reduced from."""
    seen = []

    def keep(call: Function, *args: Any) -> Any:
        seen.append(call(*args))
        return seen[-1]

    with hooks.temporary():
        hooks.around(loss, "call")(keep)
        return original(loss, *arguments), seen[-1]


def _divisor(reduction: str, by_row: Any, masks: list[Any], sample_weight: Any) -> Any:
    """What Keras has divided the sum by. None for the number of elements, which goes with the rows."""
    factors = [mask for mask in masks if mask is not None]
    if reduction == "mean_with_sample_weight" and sample_weight is not None:
        factors.append(sample_weight)
    if not factors:
        return None
    product, *others = (tf.cast(factor, tf.float32) for factor in factors)
    for other in others:
        rank = max(product.shape.rank, other.shape.rank)
        product = _with_rank(product, rank) * _with_rank(other, rank)
    return tf.reduce_sum(product)


def _with_rank(tensor: Any, rank: int) -> Any:
    return tensor[(..., *[None] * (rank - tensor.shape.rank))]
