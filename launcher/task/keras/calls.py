"""For a script on every worker: deciding whether all do a `fit`, `evaluate` or `predict` together."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from launcher.internals import hooks, keras3
from launcher.internals.hooks import Function
from launcher.internals.keras3 import MODES, Input, KerasAdapter, has_one_replica
from launcher.internals.plain_view import PlainView
from launcher.task.keras import saving
from launcher.task.keras.callbacks import Callbacks
from launcher.task.keras.shared_call import SharedCall, SharedPredict
from launcher.task.keras.traced import TracedStep
from launcher.task.workers.barrier import Purpose
from launcher.task.workers.membership import Membership

_METHODS = {"fit": "train", "train_on_batch": "train", "evaluate": "test", "test_on_batch": "test"}
_PURPOSES = {"train": Purpose.TRAIN, "test": Purpose.EVALUATE}


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[SharedCall | SharedPredict | None] = []  # None for a call that is not shared

    @property
    def top(self) -> Any:
        return self.calls[-1] if self.calls else None


class Calls:
    def __init__(self, adapter: KerasAdapter, membership: Membership) -> None:
        self._adapter, self._membership = adapter, membership
        self._stack, self._view = _Stack(), PlainView(adapter)

    def install(self) -> None:
        adapter, model = self._adapter, self._adapter.keras.Model
        adapter.substitute_input(self._substitute)
        adapter.broadcast_progress(self._broadcast)
        membership = self._membership
        saving.install(adapter, lambda: membership.files, lambda: bool(membership.strategy), self._viewed)
        for name, mode in _METHODS.items():
            hooks.around(model, name)(functools.partial(self._call, mode))
        hooks.around(model, "predict")(self._predict)
        hooks.around(model, "predict_on_batch")(self._alone)
        for mode in MODES:
            hooks.around(model, f"make_{mode}_function")(functools.partial(self._make_function, mode))
        listeners = adapter.keras.callbacks.CallbackList
        for name, then in {
            "on_train_begin": self._begin_training,
            "on_train_batch_end": lambda call: call.stopping.after_batch(),
            "on_test_batch_end": lambda call: call.stopping.after_batch(),
            "on_epoch_end": self._end_epoch,
        }.items():
            hooks.around(listeners, name)(functools.partial(self._after_callbacks, then))

    def _call(self, mode: str, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        membership, outer = self._membership, self._stack.top
        is_validation = isinstance(outer, SharedCall) and keras3.is_validation(kwargs)
        method = original.__name__
        if not (is_validation or (self._may_share(model, mode) and self._all_call(model, mode, method))):
            return self._alone(original, model, *args, **kwargs)
        call = SharedCall(membership, self._adapter, model, mode, outer)
        try:
            with self._inside(call, model), call.stopping.interrupted_together():
                if is_validation or method.endswith("_on_batch"):
                    return original(model, *args, **kwargs)
                return self._with_callbacks(call, original, model, *args, **kwargs)
        except BaseException:
            membership.is_in_sync = (outer or call).stopping.has_interrupted_all
            raise
        finally:
            if not (outer or call.group.is_lead or self._adapter.is_legacy) and membership.strategy:
                self._view.leave_totals_to_lead(model)

    def _all_call(self, model: Any, mode: str, method: str) -> bool:
        membership = self._membership
        if not membership.wait_at_barrier(_PURPOSES[mode], (method, type(model).__qualname__)):
            if mode == "train":
                membership.notices.warn(
                    f"the workers don't all call {method}() here, so those that do each train alone"
                )
            return False
        if mode == "train":
            membership.notices.training("shared")
        return True

    def _with_callbacks(self, call: SharedCall, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs)
        callbacks = Callbacks(call.group, self._adapter, given.arguments.get("callbacks"))
        given.arguments["callbacks"] = callbacks.kept
        if not call.group.is_lead:
            given.arguments["verbose"] = 0
        result = original(*given.args, **given.kwargs)
        if call.mode == "train":
            call.weights.synchronize()
            callbacks.copy_logs()
        return result

    def _predict(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        membership = self._membership
        if not self._may_share(model, "predict"):
            return self._alone(original, model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs)
        if membership.role.rank:
            given.arguments["verbose"] = 0
        with self._inside(SharedPredict(membership, self._adapter, model, None), model):
            return original(*given.args, **given.kwargs)

    def _alone(self, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._inside(None, model):
            return original(model, *args, **kwargs)

    def _may_share(self, model: Any, mode: str) -> bool:
        """Whether this call can be shared. One that a callback or another thread makes never is."""
        membership = self._membership
        if self._stack.calls or threading.current_thread() is not threading.main_thread():
            return False
        strategy = model.distribute_strategy
        if isinstance(strategy, tf.distribute.ParameterServerStrategy) or not membership.channel.connected:
            return False
        if strategy is membership.strategy and self._adapter.is_legacy:
            return False  # tf-keras works under a strategy.
        if not (strategy is membership.strategy or membership.is_data_parallel):
            if mode == "train":
                membership.notices.training("alone")
            return False
        if obstacle := self._adapter.obstacle(model):
            if strategy is membership.strategy and not has_one_replica(model):
                raise ValueError(f"cannot run Keras 3 on several workers: {obstacle}")
            if mode == "train":
                membership.notices.warn(
                    f"{obstacle}. So this training is not shared out: every worker does all of it"
                )
            return False
        return membership.join()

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
        is_ours = strategy is membership.strategy or membership.is_data_parallel
        return self._view.of(model) if is_ours else contextlib.nullcontext()

    def _substitute(self, make: Callable[[], Input], x: Any, steps: int | None) -> Input | None:
        call = self._stack.top
        return call.substitute(make, x, steps) if call else None

    def _broadcast(self, value: Any) -> Any:
        call = self._stack.top
        return call.group.broadcast(value) if isinstance(call, SharedCall) else value

    def _make_function(self, mode: str, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps the step function that Keras has made. Keras keeps it until the next `compile`."""
        result = original(model, *args, **kwargs)
        name, call = f"{mode}_function", self._stack.top
        if not (call and call.model is model and call.mode == mode):
            return result
        if not isinstance(function := getattr(model, name), _Function):
            traced = TracedStep(self._adapter, model, mode)
            setattr(model, name, function := _Function(function, traced, self._stack))
        if isinstance(call, SharedPredict):
            call.traced = function.traced
        return function

    def _after_callbacks(
        self, then: Callable[[SharedCall], None], original: Function, *args: Any, **kwargs: Any
    ) -> None:
        original(*args, **kwargs)
        if isinstance(call := self._stack.top, SharedCall):
            then(call)

    def _end_epoch(self, call: SharedCall) -> None:
        call.weights.is_due = True  # The callbacks may have written to them.
        call.stopping.after_epoch()

    def _begin_training(self, call: SharedCall) -> None:
        self._adapter.broadcast_first_epoch(call.model, call.group.broadcast)


class _Function:
    """Stands in for one of Keras's step functions, which still gets the calls that are not shared."""

    def __init__(self, own: Function, traced: TracedStep, stack: _Stack) -> None:
        self.traced, self._own, self._stack = traced, own, stack

    def __call__(self, data: Any) -> Any:
        call = self._stack.top
        return call.run(self.traced, data) if call else self._own(data)
