"""Timing Keras's steps, with their names and rows, and recording its logs as the report's metrics."""

import contextlib
import functools
import math
import threading
import time
from typing import Any

import tensorflow as tf

from launcher.internals.hooks import Function, around
from launcher.internals.keras3 import MODES, KerasAdapter, is_validation
from launcher.records.events import Fitting
from launcher.task.tracing import graphs, lines
from launcher.task.tracing.pace import local
from launcher.task.tracing.recorder import Recorder
from launcher.task.tracing.steps import Timed
from launcher.task.workers.membership import Membership

_NAMES = {"train": "train", "test": "validate", "predict": "predict"}
# Reading a tensor waits for the device, so it is not done at every step.
_COUNT_EVERY_S, _RECORD_EVERY_S = 0.25, 2
_MOST_LAYERS = 10_000


class _Call:
    """One `fit`, `evaluate`, `predict` or `*_on_batch`."""

    def __init__(self, adapter: KerasAdapter, recorder: Recorder, model: Any, mode: str) -> None:
        self._adapter, self.model, self.mode = adapter, model, mode
        self.rows: int | None = None  # of the step under way, if the workers' code has counted them
        self.recorded = time.monotonic()
        self.unread: list[tuple[int, Any]] = []  # the logs of each step since then
        self._recorder, self.step = recorder, recorder.names.owned(model, _NAMES[mode], mode)
        self._timed: Timed | None = None
        self._counted, self._counted_when = 0.0, 0.0
        self._has_uncounted = False
        self.epoch: int | None = None  # the first of a `fit`
        self.fitting: Fitting | None = None
        self.has_trained = False

    def begin_step(self) -> None:
        self.abandon_step()
        if not local.pace.call:
            self.rows, self._timed = None, Timed(self._recorder, self.step).__enter__()

    def end_step(self, data: Any) -> None:
        """Ends the timed step. `data` is a batch or its outputs, from which the rows can be counted."""
        if self.rows == 0:
            self.abandon_step()
        elif timed := self._timed:
            self._timed = None
            timed.items = self.rows or _rows_in(data)
            self._has_uncounted = not timed.items
            timed.__exit__()
            if time.monotonic() - self._counted_when > _COUNT_EVERY_S:
                self._count_rows()

    def abandon_step(self) -> None:
        if timed := self._timed:
            self._timed = None
            timed.abandon()

    def end_epoch(self) -> None:
        self.abandon_step()
        self._count_rows()
        self._counted = 0

    def _count_rows(self) -> None:
        """Reads the rows so far from Keras's loss tracker, which weights each loss by its batch's rows."""
        self._counted_when = time.monotonic()
        if self._has_uncounted and (count := _tracked_rows(self._adapter, self.model, self.mode)) is not None:
            self._recorder.add_items(self.step, max(0, count - self._counted))
            self._counted = count
        self._has_uncounted = False


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []


_calls = _Calls()


def count_rows(rows: int) -> None:
    """Adds rows to the step under way. A call whose count stays at 0 did no work, and is not timed."""
    if _calls.stack:
        _calls.stack[-1].rows = (_calls.stack[-1].rows or 0) + rows


def step_name() -> str:
    """The report's name for the steps of the call under way."""
    return _calls.stack[-1].step.name if _calls.stack else _NAMES["train"]


def install(adapter: KerasAdapter, recorder: Recorder, membership: Membership) -> None:
    keras = adapter.keras
    safely, callbacks = membership.channel.safely, keras.callbacks.CallbackList

    def whole_call(mode: str, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
            return original(model, *args, **kwargs)  # Its steps only hand work to the workers.
        if _calls.stack and is_validation(kwargs):
            safely(_calls.stack[-1].end_epoch)  # Validation resets the metrics.
        _calls.stack.append(call := _Call(adapter, recorder, model, mode))
        try:
            return original(model, *args, **kwargs)
        finally:
            safely(call.abandon_step)
            _calls.stack.pop()

    def one_batch(mode: str, original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        def timed(model: Any) -> Any:
            safely(_calls.stack[-1].begin_step)
            result = original(model, *args, **kwargs)
            safely(_calls.stack[-1].end_step, args[0] if args else kwargs.get("x"))
            return result

        is_scheduled = isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy)
        return original(model, *args, **kwargs) if is_scheduled else whole_call(mode, timed, model)

    def batch_begins(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if _calls.stack:
            if (call := _calls.stack[-1]).epoch is not None and not call.has_trained:
                safely(note_start, call, args[0])
            safely(call.begin_step)

    def note_start(call: _Call, listeners: Any) -> None:
        """Notes the epoch and iteration at which `fit` begins, now that callbacks have restored theirs."""
        params = [getattr(each, "params", None) or {} for each in listeners.callbacks]
        epochs = next((int(each["epochs"]) for each in params if each.get("epochs")), None)
        call.fitting = Fitting(
            call.step.name, call.step.calls, int(call.epoch or 0), epochs, _iterations(call.model)
        )

    def report_start(call: _Call) -> None:
        if (fitting := call.fitting) and not membership.repeats_lead:
            if fitting.iterations is not None and _iterations(call.model) != fitting.iterations + 1:
                fitting.iterations = None
            membership.channel.send(fitting)

    def batch_ends(original: Function, listeners: Any, batch: int, logs: Any = None) -> None:
        if _calls.stack:
            call = _calls.stack[-1]
            safely(call.end_step, logs["outputs"] if call.mode == "predict" and logs else None)
            if call.mode == "train":
                if not call.has_trained:
                    call.has_trained = True
                    safely(report_start, call)
                call.unread.append((call.step.calls, dict(logs or {})))
                if time.monotonic() - call.recorded > _RECORD_EVERY_S:
                    safely(record, call, logs, "")
        original(listeners, batch, logs)

    @around(callbacks, "on_epoch_begin")
    def epoch_begins(original: Function, listeners: Any, epoch: int, logs: Any = None) -> None:
        if _calls.stack and not _calls.stack[-1].has_trained:
            _calls.stack[-1].epoch = epoch
        original(listeners, epoch, logs)

    @around(callbacks, "on_epoch_end")
    def epoch_ends(original: Function, listeners: Any, epoch: int, logs: Any = None) -> None:
        if _calls.stack:
            safely(_calls.stack[-1].end_epoch)
            safely(record, _calls.stack[-1], logs, "")
        original(listeners, epoch, logs)

    @around(callbacks, "on_test_end")
    def test_ends(original: Function, listeners: Any, logs: Any = None) -> None:
        if _calls.stack:
            safely(_calls.stack[-1].end_epoch)
        if len(_calls.stack) == 1:  # Validation is in the epoch's logs.
            safely(record, _calls.stack[-1], logs, "test_")
        original(listeners, logs)

    def record(call: _Call, logs: Any, prefix: str) -> None:
        call.recorded, unread, call.unread = time.monotonic(), call.unread, []
        step, owner = (call.step.calls, call.step.name) if call.mode == "train" else (None, "")
        suffix = call.step.name.removeprefix(_NAMES[call.mode])  # Each model has its own charts.
        for name, value in {} if membership.repeats_lead else (logs or {}).items():
            with contextlib.suppress(TypeError, ValueError):  # Not one number
                if not math.isfinite(number := float(value)):
                    spoilt = (at for at, each in unread if not math.isfinite(float(each.get(name, 0))))
                    recorder.record(f"{prefix}{name}{suffix}", number, next(spoilt, step), owner)
                recorder.record(f"{prefix}{name}{suffix}", number, step, owner)

    @around(keras.layers.Layer, "__init__")
    def make_layer(original: Function, layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if len(graphs.layer_lines) < _MOST_LAYERS:
            graphs.layer_lines[getattr(layer, "name", "")] = lines.here()

    for mode, name in MODES.items():
        around(keras.Model, name)(functools.partial(whole_call, mode))
        around(keras.Model, f"{mode}_on_batch")(functools.partial(one_batch, mode))
        around(callbacks, f"on_{mode}_batch_begin")(batch_begins)
        around(callbacks, f"on_{mode}_batch_end")(batch_ends)


def _iterations(model: Any) -> int | None:
    count: Any = getattr(getattr(model, "optimizer", None), "iterations", None)
    return int(count.numpy()) if hasattr(count, "numpy") else None


def _rows_in(data: Any) -> int:
    shapes: Any = (getattr(each, "shape", ()) for each in tf.nest.flatten(data))
    return int(next((shape[0] or 0 for shape in shapes if len(shape)), 0))


def _tracked_rows(adapter: KerasAdapter, model: Any, mode: str) -> float | None:
    tracker = adapter.loss_tracker(model) if adapter.is_own(getattr(model, f"{mode}_step")) else None
    # Reading a variable that is spread over workers would be an all-reduce.
    if tracker is None or model.distribute_strategy.num_replicas_in_sync > 1:
        return None
    return float(tf.convert_to_tensor(tracker.count))
