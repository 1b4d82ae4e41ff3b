"""The lead of a script that runs once: sharing those of its `tf.function`s that train or evaluate a model."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.data_parallel.roles import Options, Role
from launcher.internals import hooks, table
from launcher.internals.hooks import Function
from launcher.task.workers.notices import Notices
from launcher.task.workers.snapshot_store import SnapshotStore

if TYPE_CHECKING:
    from launcher.collectives.group import Store
    from launcher.data_parallel.devices import Devices
    from launcher.data_parallel.generations import Opening
    from launcher.data_parallel.lead import Lead


class Leading:
    def __init__(
        self,
        role: Role,
        store: "Store",
        notices: Notices,
        options: Options,
        opening: "Opening" = contextlib.nullcontext,
    ) -> None:
        self.notices, self.options = notices, options
        self._role, self._store, self._opening = role, store, opening
        self._process, self._is_busy = os.getpid(), False
        self._eager_gradients = 0
        self.snapshots: SnapshotStore | None = None
        self.is_restarted = False

    @functools.cached_property
    def lead(self) -> "Lead":
        from launcher.data_parallel.generations import LeadGenerations
        from launcher.data_parallel.lead import Lead

        generations = LeadGenerations(self._role, self._store, self._opening, self._devices)
        return Lead(generations, self.notices, self.options)

    @functools.cached_property
    def _devices(self) -> "Devices":
        from launcher.data_parallel.devices import Devices

        return Devices(self._role, self._store, self.options.all_reduce, self.notices.warn)

    def enable_devices_at_first_op(self) -> None:
        """Sets up sums on GPUs at the first op, so that the script can configure its GPUs first."""
        is_due, deciding = True, threading.RLock()

        @table.ENSURE_INITIALIZED.around
        def initialise(original: Function, eager: Any) -> None:
            nonlocal is_due
            if is_due and os.getpid() == self._process:
                with deciding:  # Other threads wait, or their tensors would be on replaced devices.
                    if self._devices.kind:
                        self._devices.enable()
                    is_due = False
            original(eager)

    @property
    def is_free(self) -> bool:
        """Whether a step may be shared now: not inside a step, another thread or a forked process."""
        is_main = threading.current_thread() is threading.main_thread() and os.getpid() == self._process
        return is_main and not self._is_busy

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        was_free = self.is_free
        self._is_busy |= was_free
        try:
            yield
        finally:
            self._is_busy &= not was_free

    def close(self) -> None:
        if "lead" in vars(self) and os.getpid() == self._process:
            self.lead.close()

    def is_worth_sharing(self, concrete: Any) -> bool:
        """Whether the function trains, or reads weights that were trained. The answer only affects speed."""
        from launcher.internals.tensorflow import takes_variables

        variables = concrete.graph.variables
        if not variables or any(len(getattr(each, "values", ())) > 1 for each in variables):
            return False
        if takes_variables(concrete):  # A write through an argument would miss the workers' copies.
            return False
        if isinstance(step := self.lead.steps.of(concrete), str):
            return any("gradient" in op.name for op in concrete.graph.get_operations())  # to report why
        if step.has_gradients and self.is_restarted:
            self.notices.warn(
                "the script's loop begins again: at its own last checkpoint, or else at the start"
            )
        return step.has_gradients or any(self.lead.has_trained(step.variables[at]) for at in step.unwritten)

    def note_eager_gradient(self) -> None:
        self._eager_gradients += self.is_free
        if self._eager_gradients == 2:
            self.notices.training("own loop")


active: Leading | None = None


@functools.cache
def install() -> None:
    import tensorflow as tf

    from launcher.internals import datasets
    from launcher.internals import tensorflow as internals

    datasets.share_seed_generators()

    @table.CALL_FLAT.around
    def call(original: Function, concrete: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        may_share = active and active.is_free and tf.executing_eagerly() and not internals.is_recording()
        if active and may_share and active.is_worth_sharing(concrete):
            with active.busy():
                return active.lead.run(concrete, [*tensor_inputs, *captured_inputs])
        return original(concrete, tensor_inputs, captured_inputs)

    @hooks.around(tf.GradientTape, "gradient")
    def gradient(original: Function, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        is_eager = tf.executing_eagerly()
        if active and is_eager and any(hasattr(each, "assign") for each in tf.nest.flatten(sources)):
            active.note_eager_gradient()
        return original(tape, target, sources, *args, **kwargs)
