"""Keras in the process that alone runs the script. Only its step functions are replaced."""

import functools
import inspect
import itertools
import random
import threading
import zlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.data_parallel import pipeline
from launcher.internals import datasets, hooks
from launcher.internals.hooks import Function
from launcher.internals.keras3 import MODES, Input, KerasAdapter, is_validation
from launcher.internals.plain_view import PlainView
from launcher.task.keras import batches, saving, timing
from launcher.task.keras.reader import MovedDataset, Reader
from launcher.task.keras.resuming import ResumableFit
from launcher.task.keras.sources import shuffled_by
from launcher.task.keras.traced import EAGER, TracedStep
from launcher.task.workers import leading
from launcher.task.workers.files import SharedFiles

_EVENTS = [
    f"{what}_{when}"
    for what in ("train", "epoch", "train_batch", "test", "test_batch")
    for when in ("begin", "end")
]


class _State(threading.local):
    steps_left: float = 0  # in the epoch, with the one that is about to begin
    may_move_input = may_read_ahead = False
    fit: ResumableFit | None = None  # the outermost call, if it is one with snapshots
    depth = 0


_state = _State()


def install(adapter: KerasAdapter) -> None:
    keras, view, files = adapter.keras, PlainView(adapter), SharedFiles(None)
    shuffles = itertools.count()

    def call(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not leading.active:
            return original(model, *args, **kwargs)
        makers = (f"make_{mode}_function" for mode in MODES)
        has_our_functions = all(getattr(type(model), each) is getattr(keras.Model, each) for each in makers)
        is_shared = has_our_functions and leading.active.is_free and not _obstacle(adapter, model)
        before = _state.may_move_input, _state.may_read_ahead
        _state.may_move_input = is_shared and original.__name__ != "predict"
        _state.may_read_ahead = is_shared and _may_read_ahead(adapter, args[0] if args else kwargs.get("x"))
        _state.depth += 1
        try:
            with view.of(model):
                if is_shared and original.__name__ == "fit" and _state.depth == 1:
                    return fit(leading.active, original, model, *args, **kwargs)
                if _state.fit and is_validation(kwargs) and _state.depth == 2:
                    _state.fit.before_validation()
                return original(model, *args, **kwargs)
        finally:
            (_state.may_move_input, _state.may_read_ahead), _state.depth = before, _state.depth - 1

    def fit(active: leading.Leading, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not active.snapshots:
            if active.is_restarted:
                active.notices.warn("training begins again, unless the script has checkpoints of its own")
            return original(model, *args, **kwargs)
        arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
        try:
            _state.fit = ResumableFit(active, active.snapshots, adapter, model, arguments)
        except Exception as error:  # It inspects any objects of the user's, which Keras may still accept.
            active.notices.warn(
                f"this fit gets no snapshots, since its arguments cannot be compared: {error!r}"
            )
        if not _state.fit:
            return original(model, *args, **kwargs)
        files.on_write = _state.fit.on_save
        try:
            with _state.fit.signals.watching():
                return original(model, *args, **kwargs)
        finally:
            _state.fit, files.on_write = None, lambda _: None

    def on_event(event: str, original: Function, *args: Any, **kwargs: Any) -> None:
        if _state.fit and _state.depth <= 1 + event.startswith("test"):
            _state.fit.on_event(event, original, *args, **kwargs)
        else:
            original(*args, **kwargs)

    def substitute(make: Callable[[], Input], x: Any, steps: int | None) -> Input | None:
        if _state.fit and batches.are_arrays(x):
            # The seed derives from `random`, which has the run's seed, without advancing it.
            with shuffled_by(zlib.crc32(repr(random.getstate()).encode()) + next(shuffles), _state.fit.kept):
                return make()
        if not (_state.may_move_input and isinstance(x, tf.data.Dataset)):
            return None
        found = make()
        moved = pipeline.split(found.dataset) if isinstance(found.dataset, tf.data.Dataset) else None
        return Input(MovedDataset(moved), found.length) if moved else None

    def make_function(mode: str, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps the step function that Keras has made. Keras keeps it until the next `compile`."""
        result, name = original(model, *args, **kwargs), f"{mode}_function"
        if not leading.active:
            return result
        if not isinstance(getattr(model, name), _Function):
            setattr(model, name, _Function(getattr(model, name), adapter, model, mode))
        return getattr(model, name)

    def batch_begins(original: Function, callbacks: Any, batch: int, *args: Any, **kwargs: Any) -> None:
        original(callbacks, batch, *args, **kwargs)
        _state.steps_left = ((getattr(callbacks, "params", None) or {}).get("steps") or float("inf")) - batch

    for event in _EVENTS:
        hooks.around(keras.callbacks.CallbackList, f"on_{event}")(functools.partial(on_event, event))
    for mode, method in MODES.items():
        hooks.around(keras.Model, method)(call)
        hooks.around(keras.Model, f"{mode}_on_batch")(call)
        hooks.around(keras.Model, f"make_{mode}_function")(functools.partial(make_function, mode))
        hooks.around(keras.callbacks.CallbackList, f"on_{mode}_batch_begin")(batch_begins)
    adapter.substitute_input(substitute)
    saving.install(adapter, lambda: files if leading.active else None, lambda: False, view.of)


class _Function:
    """Stands in for Keras's `train_function`, `test_function` or `predict_function`."""

    def __init__(self, own: Function, adapter: KerasAdapter, model: Any, mode: str) -> None:
        self._own, self._adapter, self._model, self._mode = own, adapter, model, mode
        self._traced = TracedStep(adapter, model, mode)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def __call__(self, data: Any) -> Any:
        adapter, model, active = self._adapter, self._model, leading.active
        if not (active and tf.executing_eagerly()):
            return self._own(data)
        obstacle = _obstacle(adapter, model)
        if obstacle or not active.is_free:
            if obstacle and (active.is_free or self._mode == "train"):
                active.notices.not_shared(obstacle)
            with active.busy():
                return self._own(data)
        reader, results = Reader(active.lead, self._traced, data), list[Any]()
        steps_left, _state.steps_left = _state.steps_left, 0
        if (fit := _state.fit) and fit.model is model and self._mode != "predict":
            fit.traced[self._mode] = self._traced
            if fit.is_skipping:
                return self._skip(fit, reader)
        with active.busy():
            for done in range(adapter.steps_per_execution(model)):
                # Never read past an epoch's end: a callback may be about to change the data.
                if not (found := reader.step(reads_ahead=_state.may_read_ahead and steps_left - done > 1)):
                    break
                results.append(found[0])
                timing.count_rows(found[1])
        if not results:
            raise StopIteration
        return batches.joined(results) if self._mode == "predict" else results[-1]

    def _skip(self, fit: ResumableFit, reader: Reader) -> Any:
        timing.count_rows(0)
        is_unread = fit.may_leave_unread(self._mode)
        count = self._adapter.steps_per_execution(self._model)
        if is_unread is None or not (is_unread or any([reader.skip() for _ in range(count)])):
            raise StopIteration
        return fit.skipped(self._mode)


def _may_read_ahead(adapter: KerasAdapter, x: Any) -> bool:
    """Whether to read `x` ahead. A generator may depend on this step's callbacks, or wait for them."""
    if isinstance(x, tf.data.Dataset):
        return datasets.is_self_contained(x)
    return isinstance(x, adapter.keras.utils.Sequence) or batches.are_arrays(x)


def _obstacle(adapter: KerasAdapter, model: Any) -> str | None:
    if threading.current_thread() is not threading.main_thread():
        return "it is not called from the main thread"
    return EAGER if model.run_eagerly else adapter.obstacle(model)
