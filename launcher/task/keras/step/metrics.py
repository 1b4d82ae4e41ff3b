"""Every worker's metrics count the whole batch. Needs a wrapped function's `_fn` and `_fn_kwargs`."""

import inspect
from typing import Any

import tensorflow as tf

from launcher.task.hooks import Function
from launcher.task.keras.flavours import Flavour
from launcher.task.keras.step.row_wise import is_row_wise
from launcher.task.keras.step.shared import SharedStep, weighted
from launcher.task.keras.step.variables import Writes


def install(step: SharedStep, flavour: Flavour, model: Any, writes: Writes, known_rows: int | None) -> None:
    """`known_rows` is the number of rows in the batch, where Keras's own step would have known it."""

    def update(original: Function, metric: Any, *args: Any, **kwargs: Any) -> Any:
        if not step.is_watching or writes.is_summing or flavour.holds_metrics(metric):
            return original(metric, *args, **kwargs)
        if _takes_values(flavour, metric):
            return track(original, metric, *args, **kwargs)
        if _adds_up(flavour, metric, args[1] if args[1:] else kwargs.get("y_pred")):
            return add(step.presence, original, metric, *args, **kwargs)
        step.settle()  # It may read the weights or the learning rate.
        if not (whole := step.whole((args, kwargs))):
            return add(step.presence, original, metric, *args, **kwargs)
        with step.aside():
            return original(metric, *whole[0], **whole[1])

    def add(weight: Any, original: Function, *args: Any, **kwargs: Any) -> Any:
        with writes.summed(weight):
            return original(*args, **kwargs)

    def track(original: Function, metric: Any, values: Any, sample_weight: Any = None) -> Any:
        """A Mean or a Sum. It takes a value for each row, or one for the batch, such as its loss."""
        if any(metric is each for each in flavour.output_losses(model)):
            sample_weight = known_rows
        values = values if tf.is_tensor(values) else tf.convert_to_tensor(values)
        if step.has_rows(values):
            weight = step.presence if step.is_local(values) else step.share
            return add(weight, original, metric, values, sample_weight)
        values = weighted(step.part(values), tf.math.divide_no_nan(1.0, step.share))
        weight = step.presence if step.is_local(sample_weight) else step.share
        return add(weight, original, metric, values, sample_weight)

    def result(original: Function, metric: Any, *args: Any) -> Any:
        if step.is_watching and not writes.is_summing:
            step.settle()
        return original(metric, *args)

    flavour.around_metrics(update, result)


def _takes_values(flavour: Flavour, metric: Any) -> bool:
    method = inspect.unwrap(type(metric).update_state)
    return (
        flavour.is_own(method)
        and "values" in inspect.signature(method).parameters
        and hasattr(metric, "total")
    )


def _adds_up(flavour: Flavour, metric: Any, y_pred: Any) -> bool:
    """Keras's own metrics keep sums over rows. Nothing says that another one does."""
    if not flavour.is_own(type(metric).update_state):
        return False
    return not hasattr(metric, "_fn") or is_row_wise(flavour, metric._fn, metric._fn_kwargs, y_pred)
