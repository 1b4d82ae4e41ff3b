"""Snapshots of a `fit` on the lead, and going on from one after the script has started again.

Keras's loop then runs from its first epoch with no step computed and no callback called, which advances any
kind of input to the right batch. At the snapshot's step, the state is restored.
"""

import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from launcher.data_parallel import snapshots
from launcher.data_parallel.snapshots import Array, Snapshot
from launcher.data_parallel.step import Step
from launcher.internals import datasets
from launcher.internals import tensorflow as internals
from launcher.internals.hooks import Function
from launcher.internals.keras3 import KerasAdapter
from launcher.task.keras import (
    batches,
    callback_files,
    fit_state,
    identity,
    opened_files,
    saved_models,
    timing,
)
from launcher.task.keras.callback_state import CallbackStates
from launcher.task.keras.fit_signals import FitSignals
from launcher.task.keras.traced import TracedStep
from launcher.task.workers.leading import Leading
from launcher.task.workers.snapshot_store import SnapshotStore
from launcher.text import listing

_ENDS_ALWAYS_KEPT = 64  # calls; a script may make thousands of short ones


class ResumableFit:
    def __init__(
        self,
        leading: Leading,
        store: SnapshotStore,
        adapter: KerasAdapter,
        model: Any,
        arguments: Mapping[str, Any],
    ) -> None:
        self.model, self._leading, self._store, self._adapter = model, leading, store, adapter
        self.traced: dict[str, TracedStep] = {}  # by mode
        self.kept: list[Any] = []  # objects that its input needs to stay alive
        self._number, store.calls = store.calls + 1, store.calls + 1
        self._arguments, self._identity = arguments, identity.of(adapter, model, arguments)
        self._target = self._own_snapshot()  # the snapshot to resume from, until its step is reached
        self._listeners: Any = None
        self._files = callback_files.CallbackFiles()
        self._epoch, self._step, self._steps = 0, 0, {"train": 0, "test": 0}
        self._lengths: dict[str, int] = {}  # in steps, of a whole pass over the data
        self._logs: Any = None
        self._skipped, self._has_saved = 0, False
        self._before_validation: dict[str, Any] | None = None
        self.signals = FitSignals(can_wait=lambda: not self._target)

    @property
    def is_skipping(self) -> bool:
        return self._target is not None

    def may_leave_unread(self, mode: str) -> bool | None:
        """Whether a skipped step need not read its batch. None if such a pass over the data is at its end."""
        assert self._target
        is_over = mode == "test" or self._epoch < self._target.epoch or self._target.step is None
        if not (is_over and mode in self._lengths and self._starts_afresh[mode]):
            return False
        return True if self._steps[mode] < self._lengths[mode] else None

    def skipped(self, mode: str) -> Any:
        """Counts a step that was skipped, and returns the logs that Keras is to get for it."""
        target = self._target
        assert target
        self._steps[mode] += 1
        is_target = mode == "train" and (self._epoch, self._step + 1) == (target.epoch, target.step)
        return snapshots.decode_plain(target.logs) if is_target else {}

    def on_event(self, event: str, original: Function, listeners: Any, *args: Any, **kwargs: Any) -> None:
        """Takes an event of Keras's CallbackList, and passes it on unless its step is being skipped."""
        self._listeners = self._listeners or listeners
        if listeners is not self._listeners:
            return original(listeners, *args, **kwargs)  # type: ignore[no-any-return]
        call = functools.partial(original, listeners, *args, **kwargs)
        logs = kwargs.get("logs", args[1] if args[1:] else None)
        if event == "train_begin":
            return self._begin(call)
        if event == "train_end":
            if self._target:
                raise RuntimeError("this fit's data ends before the place of its snapshot. Start a new run")
            return original(listeners, logs=(args[0] if args else logs) or self._logs)  # type: ignore[no-any-return]
        if event == "epoch_begin":
            self._epoch, self._step, self._steps["train"] = args[0], 0, 0
        elif event in ("test_begin", "test_end"):
            self._end_pass("test")
        target = self._target
        if not target:
            with opened_files.watching(self._files.on_open):
                call()
        elif event == "epoch_begin" and self._epoch == target.epoch and target.step:
            with self._callbacks.called_while_skipping(), opened_files.watching(self._files.on_open):
                call()
        if event == "train_batch_end":
            self._step += 1
            self._after_step(self._step, logs)
        elif event == "epoch_end":
            self._end_pass("train")
            self._before_validation = None
            self._after_step(None, logs)
        elif event == "test_batch_end" and self.signals.is_asked and self._before_validation:
            self._save(self._step, self._before_validation)
            self.signals.obey()

    def on_save(self, path: str) -> None:
        self._store.saved_models.add(self._files.models.note(path))

    def before_validation(self) -> None:
        """Holds the variables' values, since validation resets the metrics. This copies no weight."""
        if not self._target:
            self._before_validation = self._values()

    def _own_snapshot(self) -> Snapshot | None:
        warn = self._leading.notices.warn
        if not (data := self._store.load(self._number)):
            if self._store.has_earlier and self._number == 1:
                warn("no snapshot was kept, so training begins again, or at a checkpoint of its own")
            return None
        try:
            found = snapshots.decode(data)
            changed = [name for name, own in self._identity.items() if found.identity.get(name, own) != own]
            if changed:
                raise ValueError(f"there is a change in {' and '.join(changed)}")
            if found.epoch >= self._arguments.get("epochs", 1):
                raise ValueError("it is past the last epoch")
            has_finished = self._ends_at(found.epoch, found.step, found.stops)
            saved_models.check(found, self._store.saved_models, has_finished)
        except ValueError as error:
            warn(f"fit number {self._number} does not go on from its snapshot, since {error}")
            return None
        return found

    @functools.cached_property
    def _starts_afresh(self) -> dict[str, bool]:
        given = self._arguments
        pairs = {"train": ("x", "steps_per_epoch"), "test": ("validation_data", "validation_steps")}
        return {
            mode: not given.get(steps)
            and isinstance(given.get(data), tf.data.Dataset)
            and datasets.starts_afresh(given[data])
            for mode, (data, steps) in pairs.items()
        }

    def _end_pass(self, mode: str) -> None:
        if self._steps[mode]:
            self._lengths.setdefault(mode, self._steps[mode])
        self._steps[mode] = 0

    def _begin(self, call: Function) -> None:
        if self._target:
            callback_files.discard_backups(self._listeners.callbacks)
        call()
        if self._target:
            self._adapter.forget_backup(self.model)
        self.signals.wrap_handlers()
        self._callbacks = CallbackStates(self._adapter, self.model, self._listeners.callbacks)
        self._bests = self._callbacks.bests

    def _after_step(self, step: int | None, logs: Any) -> None:
        """Restores or saves a snapshot, if one is due at the end of this step or, with None, of the epoch."""
        if target := self._target:
            self._skipped += step is not None
            if (self._epoch, step) == (target.epoch, target.step):
                self._restore(target)
            return
        self._logs, is_kept = logs, self._number <= _ENDS_ALWAYS_KEPT
        # A model that is saved as the best must be known as such, or a worse one could replace it.
        bests, self._bests = self._bests, self._callbacks.bests
        is_first_or_last = is_kept and (not self._has_saved or self._is_last(step))
        is_due = is_first_or_last or bests != self._bests or self._store.is_due
        if self.signals.is_asked or (is_due and not self._is_cut_short):
            self._save(step, self._values())
        if self.signals.is_asked:
            self.signals.obey()

    @property
    def _is_cut_short(self) -> bool:
        """Whether the script stops training because of a signal. Then a resumed run is to train on."""
        return bool(self.model.stop_training) and self.signals.has_reached_script

    @property
    def _stops(self) -> bool:
        return bool(self.model.stop_training) and not self._is_cut_short

    def _is_last(self, step: int | None) -> bool:
        return self._ends_at(self._epoch, step, self._stops)

    def _ends_at(self, epoch: int, step: int | None, stops: bool) -> bool:
        return step is None and (stops or epoch + 1 >= self._arguments.get("epochs", 1))

    def _variables(self) -> dict[str, Any]:
        graphs = self.traced["train"].graphs if "train" in self.traced else []
        return fit_state.variables(self._adapter, self.model, graphs)

    def _values(self) -> dict[str, Any]:
        """The variables' values. They share the buffers, which the next step copies before it writes."""
        return {name: each.read_value() for name, each in self._variables().items()}

    def _steps_by_name(self) -> dict[str, Step]:
        found = {
            f"{mode} {graph.structured_input_signature}": self._leading.lead.steps.of(graph)
            for mode, traced in self.traced.items()
            for graph in traced.graphs
        }
        return {name: step for name, step in found.items() if isinstance(step, Step)}

    def _save(self, step: int | None, values: dict[str, Any]) -> None:
        began = time.monotonic()
        snapshot = Snapshot(
            format=snapshots.FORMAT,
            identity=self._identity,
            epoch=self._epoch,
            step=step,
            stops=self._stops,
            logs=snapshots.encode_plain(self._logs) or snapshots.encode_plain({}) or b"",
            variables={},
            callbacks=self._callbacks.changes(self.signals.scripts_handlers),
            random=fit_state.random_state() if self._is_input_native else b"",
            draws={
                name: {count: Array.of(each) for count, each in own.counters.items() if count}
                for name, own in self._steps_by_name().items()
            },
        )
        add_models = self._files.save(snapshot, self._callbacks, self._is_last(step))

        def encode() -> Iterator[bytes]:
            snapshot.variables = {name: Array.of(internals.view(each)) for name, each in values.items()}
            add_models()
            return snapshots.encode(snapshot)

        self._store.save(self._number, encode, time.monotonic() - began)
        self._has_saved = True
        if self.signals.is_asked:
            self._store.flush()

    @property
    def _is_input_native(self) -> bool:
        """Whether no Python code makes the batches. Such code draws random numbers ahead of the steps."""
        given = self._arguments.get("x")
        if isinstance(given, tf.data.Dataset):
            return not any(
                "PyFunc" in kind for each in datasets.stages(given) for kind in datasets.op_kinds(each)
            )
        return batches.are_arrays(given)

    def _restore(self, snapshot: Snapshot) -> None:
        self._target, self._logs, self._has_saved = None, snapshots.decode_plain(snapshot.logs), True
        fit_state.restore_variables(self._variables(), snapshot)
        if lost := self._callbacks.restore(snapshot.callbacks):
            self._leading.notices.warn(
                f"warning: {listing(lost)} of this fit's callbacks could not be restored. Make such objects "
                "before training begins, or keep numbers, text and arrays instead"
            )
        self._files.restore(snapshot, self._callbacks)
        self._store.saved_models.update(self._files.models.stamps)
        self._bests, self.model.stop_training = self._callbacks.bests, snapshot.stops
        fit_state.restore_random_state(snapshot.random)
        for name, step in self._steps_by_name().items():
            step.counters |= {
                count: tf.constant(each.value()) for count, each in snapshot.draws.get(name, {}).items()
            }
        if self._is_last(snapshot.step):
            what = "had finished, and is not trained again"
        elif snapshot.step is None:
            what = f"goes on after epoch {self._epoch + 1}"
        else:
            what = f"goes on after step {snapshot.step} of epoch {self._epoch + 1}"
        self._leading.notices.resumed(f"fit number {self._number} {what}", timing.step_name(), self._skipped)
