"""The adapter for Keras 3: what sharing and timing need from its insides. tf_keras.py overrides it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.internals import table
from launcher.internals.hooks import Function
from launcher.internals.names import release

MODES = {"train": "fit", "test": "evaluate", "predict": "predict"}


class Input(NamedTuple):
    dataset: Any
    length: int | None  # in batches, if it is known


# Takes a maker of Keras's input, the user's `x` and the steps asked for. Returns a replacement, or None.
Substitute = Callable[[Callable[[], Input], Any, int | None], Input | None]


class KerasAdapter:
    is_legacy = False
    sharing, timing = table.KERAS_SHARING, table.KERAS_TIMING
    savers = table.KERAS_SAVERS  # the functions that write a model to a path, which they do not store

    def __init__(self, keras: Any) -> None:
        self.keras = keras
        self.optimizers: tuple[type, ...] = (keras.optimizers.Optimizer,)

    def is_own(self, function: Any) -> bool:
        return str(getattr(function, "__module__", "")).startswith(f"{self.keras.__name__}.src.")

    def broadcast_progress(self, broadcast: Callable[[Any], Any]) -> None:
        """Has tf-keras begin at the lead's restored epoch and step. Keras 3 has `broadcast_first_epoch`."""

    def substitute_input(self, substitute: Substitute) -> None:
        @table.MAKE_EPOCH_ITERATOR.around
        def iterate(original: Function, epochs: Any, x: Any, *args: Any, **kwargs: Any) -> None:
            original(epochs, x, *args, **kwargs)
            adapter, steps = epochs.data_adapter, epochs.steps_per_epoch
            if found := substitute(lambda: Input(adapter.get_tf_dataset(), adapter.num_batches), x, steps):
                epochs.data_adapter, epochs._num_batches = _DataAdapter(adapter, *found), found.length

    def steps_per_execution(self, model: Any) -> int:
        return int(model.steps_per_execution)

    def knows_rows(self, model: Any, mode: str) -> bool:
        """Whether Keras traces its step for the batch at hand, which weights each output's logged loss."""
        return mode == "predict" or (release("keras") >= (3, 16) and model.steps_per_execution == 1)

    def step_function(self, model: Any, mode: str) -> Function:
        step = getattr(model, f"{mode}_step")

        def one_step_on_data(data: Any) -> Any:
            return model.distribute_strategy.run(step, args=(data,))

        made: Function = tf.autograph.experimental.do_not_convert(one_step_on_data)
        return made

    def obstacle(self, model: Any) -> str | None:
        """Why the model's steps cannot be shared, if so."""
        if not has_one_replica(model):
            return "its strategy has several devices in one worker; give each GPU a worker, with `gpus: 1`"
        if self.is_legacy and in_strategy(model):
            kind = type(model.distribute_strategy).__name__
            return f"the model is in a {kind}, which `data_parallel` replaces; remove that"
        return None

    def is_built(self, optimizer: Any) -> bool:
        return bool(getattr(optimizer, "built", False))

    def loss_tracker(self, model: Any) -> Any:
        """The metric in which Keras's own steps count their rows, if there is one."""
        return model._loss_tracker if model.compiled and release("keras") >= (3, 3) else None

    def variables_of(self, optimizer: Any) -> list[Any]:
        return list(optimizer.variables)

    def variables(self, model: Any) -> dict[tuple[str, int], Any]:
        """The model's variables, by owner and position. Weights have the owner "", unlike all others."""
        owners = {"": model.weights if model.built else []}
        owners["metrics"] = [each for metric in model.metrics for each in metric.variables]
        for name, value in vars(model).items():
            if isinstance(value, self.optimizers):
                owners[name] = self.variables_of(value)
        return {
            (owner, index): variable
            for owner, variables in owners.items()
            for index, each in enumerate(variables)
            if isinstance(variable := self.tf_variable(each), tf.Variable) and variable.dtype != tf.string
        }

    def layers(self, model: Any) -> list[Any]:
        return [each for each in model._flatten_layers() if not isinstance(each, self.keras.metrics.Metric)]

    def forget_backup(self, model: Any) -> None:
        """Drops the epoch that BackupAndRestore has restored, so that `fit` begins where it was told to."""
        model._initial_epoch = None

    def tf_variable(self, variable: Any) -> Any:
        return variable if isinstance(variable, tf.Variable) else variable.value

    def broadcast_first_epoch(self, model: Any, broadcast: Callable[[Any], Any]) -> None:
        """Has `fit` begin at the epoch that the lead's BackupAndRestore has restored."""
        model._initial_epoch = broadcast(model._initial_epoch if table.INITIAL_EPOCH.is_expected else None)

    def serve_predictions(self, model: Any, data: Any) -> list[Any]:
        """The outputs that one call of `predict_function` takes from our iterator."""
        return list(data)


class _DataAdapter:
    def __init__(self, adapter: Any, batches: Any, count: int | None) -> None:
        self._adapter, self._batches, self.num_batches = adapter, batches, count

    def get_tf_dataset(self) -> Any:
        return self._batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)


def is_validation(arguments: Mapping[str, Any]) -> bool:
    """Whether `fit` has called `evaluate`, judging by the keyword arguments of that call."""
    return bool(arguments.get("_use_cached_eval_dataset"))


def is_callback(callback: Any, *kinds: str) -> bool:
    """Whether a callback is an instance of one of these classes of Keras 3 or tf-keras."""
    packages = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    return isinstance(callback, tuple(getattr(each.callbacks, kind) for each in packages for kind in kinds))


def is_progress_bar(callback: Any) -> bool:
    tqdm = sys.modules.get("tqdm.keras")
    return is_callback(callback, "ProgbarLogger") or bool(tqdm and isinstance(callback, tqdm.TqdmCallback))


def choose_direction(callback: Any) -> None:
    """Has a callback choose min or max now. Later, that choice would reset its restored best value."""
    if getattr(callback, "monitor_op", True) is None:
        callback._set_monitor_op()


def in_strategy(model: Any) -> bool:
    strategy = getattr(model, "distribute_strategy", None)
    return strategy is not None and not isinstance(strategy, table.DEFAULT_STRATEGY.get())


def has_one_replica(model: Any) -> bool:
    """Whether this process holds only one replica of the model."""
    return not in_strategy(model) or len(model.distribute_strategy.extended.worker_devices) == 1
