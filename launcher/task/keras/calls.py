"""Deciding, at each `fit`, `evaluate`, `predict` and `*_on_batch`, whether the workers do it together."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from launcher.task import hooks
from launcher.task.hooks import Function
from launcher.task.keras import predicting, saving
from launcher.task.keras.callbacks import Callbacks
from launcher.task.keras.flavours import Flavour, Input
from launcher.task.keras.plain_view import PlainView
from launcher.task.keras.shared_call import SharedCall
from launcher.task.keras.sources import Source
from launcher.task.keras.step.compiled import CompiledStep
from launcher.task.keras.weights import Weights
from launcher.task.workers.group import Purpose
from launcher.task.workers.membership import Membership

_METHODS = {"fit": "train", "train_on_batch": "train", "evaluate": "test", "test_on_batch": "test"}
_PURPOSES = {"train": Purpose.TRAIN, "test": Purpose.EVALUATE}


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[SharedCall | SharedPredict | None] = []  # None: this worker's own

    @property
    def top(self) -> Any:
        return self.calls[-1] if self.calls else None


class SharedPredict:
    mode = "predict"

    def __init__(self, membership: Membership, flavour: Flavour, model: Any) -> None:
        self.model, self._membership, self._flavour = model, membership, flavour
        self.predict: Callable[[Any], Any] | None = None

    def substitute(self, make: Callable[[], Input], x: Any, steps: int | None) -> Input:
        group = self._membership.group
        assert group
        weights = functools.cache(Weights(group, self._flavour, self.model).of_model)

        def meet(fingerprint: int) -> bool:
            return self._membership.meet(Purpose.PREDICT, (fingerprint, weights()))

        source = Source(make(), x, steps, lambda own: predicting.Rounds(group, own, self._predict, meet))
        return Input(source, source.count)

    def _predict(self, batch: Any) -> Any:
        assert self.predict
        return self.predict(batch)


class Calls:
    def __init__(self, flavour: Flavour, membership: Membership) -> None:
        self._flavour, self._membership = flavour, membership
        self._stack, self._view = _Stack(), PlainView(flavour)

    def install(self) -> None:
        flavour, model = self._flavour, self._flavour.keras.Model
        flavour.install(self._substitute, self._leads)
        saving.install(flavour, self._membership, self._viewed)
        for name, mode in _METHODS.items():
            hooks.around(model, name)(functools.partial(self._call, mode))
        hooks.around(model, "predict")(self._predict)
        hooks.around(model, "predict_on_batch")(self._alone)
        for mode in ("train", "test", "predict"):
            hooks.around(model, f"make_{mode}_function")(functools.partial(self._make_function, mode))
        listeners = flavour.keras.callbacks.CallbackList
        for name, then in {
            "on_train_begin": self._begin_training,
            "on_train_batch_end": lambda call: call.stopping.after_batch(),
            "on_test_batch_end": lambda call: call.stopping.after_batch(),
            "on_epoch_end": lambda call: call.stopping.after_epoch(),
        }.items():
            hooks.around(listeners, name)(functools.partial(self._after_callbacks, then))

    def _call(self, mode: str, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        membership, outer = self._membership, self._stack.top
        is_validation = isinstance(outer, SharedCall) and kwargs.get("_use_cached_eval_dataset")
        if not (
            is_validation or (self._may_share(model, mode) and self._meet(model, mode, original.__name__))
        ):
            return self._alone(original, model, *args, **kwargs)
        assert membership.group
        call = SharedCall(
            membership.group, membership.board, self._flavour, model, mode, outer, membership.warn
        )
        try:
            with self._inside(call, model), call.stopping.interrupted_together():
                if is_validation or original.__name__.endswith("_on_batch"):
                    return original(model, *args, **kwargs)
                return self._with_callbacks(call, original, model, *args, **kwargs)
        except BaseException:
            membership.is_in_step = (outer or call).stopping.has_interrupted_all
            raise
        finally:
            if not (outer or call.group.is_lead or self._flavour.is_legacy) and membership.strategy:
                self._view.leave_totals_to_lead(model)

    def _meet(self, model: Any, mode: str, method: str) -> bool:
        membership = self._membership
        if not membership.meet(_PURPOSES[mode], (method, type(model).__qualname__)):
            if mode == "train":
                membership.warn(
                    f"the workers don't all call {method}() here, so those that do each train alone"
                )
            return False
        if mode == "train":
            membership.say("shared")
            if model.jit_compile:
                membership.warn(
                    "XLA cannot compile a step that spans workers, so it runs without jit_compile"
                )
        return True

    def _with_callbacks(self, call: SharedCall, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs)
        callbacks = Callbacks(call.group, self._flavour, given.arguments.get("callbacks"))
        given.arguments["callbacks"] = callbacks.kept
        if not call.group.is_lead:
            given.arguments["verbose"] = 0
        result = original(*given.args, **given.kwargs)
        if call.mode == "train":
            call.weights.level()
            callbacks.copy_logs()
        return result

    def _predict(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        membership = self._membership
        if not self._may_share(model, "predict"):
            return self._alone(original, model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs)
        if membership.role.rank:
            given.arguments["verbose"] = 0
        with self._inside(SharedPredict(membership, self._flavour, model), model):
            return original(*given.args, **given.kwargs)

    def _alone(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._inside(None, model):
            return original(model, *args, **kwargs)

    def _may_share(self, model: Any, mode: str) -> bool:
        """What a callback or another thread calls is that worker's own business."""
        membership = self._membership
        if self._stack.calls or threading.current_thread() is not threading.main_thread():
            return False
        strategy = model.distribute_strategy
        if isinstance(strategy, tf.distribute.ParameterServerStrategy) or not membership.channel.connected:
            return False
        if strategy is membership.strategy and self._flavour.is_legacy:
            return False  # tf-keras works under a strategy.
        if not (strategy is membership.strategy or membership.is_data_parallel):
            if mode == "train":
                membership.say("alone")
            return False
        if obstacle := self._obstacle(model):
            if strategy is membership.strategy and not _has_one_replica(strategy):
                raise ValueError(f"cannot run Keras 3 on several workers: {obstacle}")
            if mode == "train":
                membership.warn(
                    f"{obstacle}. So this training is not shared out: every worker does all of it"
                )
            return False
        return membership.join()

    def _obstacle(self, model: Any) -> str | None:
        strategy = model.distribute_strategy
        if not _has_one_replica(strategy):
            return "its strategy has several devices in one worker; give each GPU a worker, with `gpus: 1`"
        if self._flavour.is_legacy and _is_in_strategy(model):
            return f"the model is in a {type(strategy).__name__}, which `data_parallel` replaces; remove that"
        if any(
            getattr(layer, "stateful", False) and hasattr(layer, "states")
            for layer in model._flatten_layers()
        ):
            return "a stateful RNN keeps a state for each row of the batch"
        return None

    @contextlib.contextmanager
    def _inside(self, call: SharedCall | SharedPredict | None, model: Any) -> Iterator[None]:
        self._stack.calls.append(call)
        try:
            with self._viewed(model), self._membership.in_keras():
                yield
        finally:
            self._stack.calls.pop()

    def _viewed(self, model: Any) -> contextlib.AbstractContextManager[None]:
        membership, strategy = self._membership, getattr(model, "distribute_strategy", None)
        is_ours = strategy is not None and (strategy is membership.strategy or membership.is_data_parallel)
        if is_ours and not self._flavour.is_legacy and _is_in_strategy(model) and _has_one_replica(strategy):
            return self._view.on()
        return contextlib.nullcontext()

    def _substitute(self, make: Callable[[], Input], x: Any, steps: int | None) -> Input | None:
        call = self._stack.top
        return call.substitute(make, x, steps) if call else None

    def _leads(self, value: Any) -> Any:
        call = self._stack.top
        return call.group.leads(value) if isinstance(call, SharedCall) else value

    def _make_function(self, mode: str, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras keeps the function until the next `compile`, and ours goes with it."""
        result = original(model, *args, **kwargs)
        name, call = f"{mode}_function", self._stack.top
        if not (call and call.model is model and call.mode == mode):
            return result
        if not isinstance(function := getattr(model, name), _Function):
            setattr(model, name, function := _Function(function, self._stack, self._flavour))
        if isinstance(call, SharedPredict):
            function.step = call.predict = function.step or _compiled_predict(model)
        else:
            function.step = function.step or CompiledStep(
                call.group, self._flavour, model, f"{mode}_step", self._membership.warn
            )
        return function

    def _after_callbacks(
        self, then: Callable[[SharedCall], None], original: Function, *args: Any, **kwargs: Any
    ) -> None:
        original(*args, **kwargs)
        if isinstance(call := self._stack.top, SharedCall):
            then(call)

    def _begin_training(self, call: SharedCall) -> None:
        self._flavour.share_first_epoch(call.model, call.group.leads)


class _Function:
    """Stands in for one of Keras's step functions, which calls that are not shared still get."""

    def __init__(self, own: Function, stack: _Stack, flavour: Flavour) -> None:
        self.step: Any = None
        self._own, self._stack, self._flavour = own, stack, flavour

    def __call__(self, data: Any) -> Any:
        call = self._stack.top
        if isinstance(call, SharedPredict):
            return predicting.joined(self._flavour.serve_predictions(call.model, data))
        return call.run(self.step, data) if call else self._own(data)


def _compiled_predict(model: Any) -> Any:
    step = tf.autograph.experimental.do_not_convert(lambda batch: model.predict_step(batch))
    return (
        step
        if model.run_eagerly
        else tf.function(step, reduce_retracing=True, jit_compile=bool(model.jit_compile))
    )


def _is_in_strategy(model: Any) -> bool:
    return type(model.distribute_strategy).__name__ != "_DefaultDistributionStrategy"


def _has_one_replica(strategy: Any) -> bool:
    return (
        type(strategy).__name__ == "_DefaultDistributionStrategy"
        or len(strategy.extended.worker_devices) == 1
    )
