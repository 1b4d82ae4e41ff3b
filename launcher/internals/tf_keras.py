"""The adapter for tf-keras."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.internals import table
from launcher.internals.hooks import Function
from launcher.internals.keras3 import Input, KerasAdapter, Substitute


class TfKerasAdapter(KerasAdapter):
    is_legacy = True
    sharing, timing, savers = table.TF_KERAS_SHARING, table.TF_KERAS_TIMING, table.TF_KERAS_SAVERS

    def __init__(self, keras: Any) -> None:
        super().__init__(keras)
        self.optimizers += (keras.optimizers.legacy.Optimizer,)

    def substitute_input(self, substitute: Substitute) -> None:
        @table.GET_DATA_HANDLER.around
        def get_data_handler(original: Function, **given: Any) -> Any:
            make = functools.cache(functools.partial(original, **given))
            found = substitute(
                lambda: Input(make()._dataset, make().inferred_steps),
                given["x"],
                given.get("steps_per_epoch"),
            )
            handler = make()
            if found:
                handler._dataset, handler._inferred_steps = found
                handler._infer_steps = lambda *_: handler._inferred_steps
            return handler

    def broadcast_progress(self, broadcast: Callable[[Any], Any]) -> None:
        @table.LOAD_PROGRESS.around
        def first_epoch_and_step(original: Function, *args: Any) -> Any:
            return broadcast(original(*args))

    def steps_per_execution(self, model: Any) -> int:
        return 1 if model._steps_per_execution is None else int(model._steps_per_execution.numpy())

    def knows_rows(self, model: Any, mode: str) -> bool:
        return False

    def step_function(self, model: Any, mode: str) -> Function:
        step, counter = getattr(model, f"{mode}_step"), getattr(model, f"_{mode}_counter")

        def run_step(data: Any) -> Any:
            outputs = step(data)
            counter.assign_add(1)
            return outputs

        return run_step

    def is_built(self, optimizer: Any) -> bool:
        return bool(getattr(optimizer, "_built", False))  # It is set only once it is true.

    def loss_tracker(self, model: Any) -> Any:
        return None if model.compiled_loss is None else model.compiled_loss._total_loss_mean

    def forget_backup(self, model: Any) -> None:
        model._training_state = None

    def variables_of(self, optimizer: Any) -> list[Any]:
        found = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        rate = getattr(optimizer, "_learning_rate", None)  # Legacy optimisers have none.
        return [*found, *([rate] if isinstance(rate, tf.Variable) else [])]

    def broadcast_first_epoch(self, model: Any, broadcast: Callable[[Any], Any]) -> None:
        """Does nothing: tf-keras reads its first epoch later, where `broadcast_progress` has its hook."""

    def serve_predictions(self, model: Any, data: Any) -> list[Any]:
        return [next(data) for _ in range(self.steps_per_execution(model))]
