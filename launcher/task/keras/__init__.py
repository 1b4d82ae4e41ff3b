"""Keras 3 and tf-keras inside a task: their steps are timed, and their work is shared among the workers."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from launcher.internals import hooks, table
from launcher.internals.names import MissingError
from launcher.task import features, imports
from launcher.task.tracing.recorder import Recorder
from launcher.task.workers import leading, vocabularies
from launcher.task.workers.membership import Membership

if TYPE_CHECKING:
    from launcher.internals.keras3 import KerasAdapter


def install_on_import(recorder: Recorder, membership: Membership) -> None:
    def install(adapter: "KerasAdapter") -> None:
        from launcher.task.keras import timing

        if membership.role.has_peers:
            _share_or_refuse(adapter, None if leading.active else membership)
        features.install(
            membership.channel, [(adapter.timing, lambda: timing.install(adapter, recorder, membership))]
        )

    _on_import(install)


@functools.cache
def install_in_host_program() -> None:
    _on_import(lambda adapter: _share_or_refuse(adapter, None))


def _on_import(install: Callable[["KerasAdapter"], None]) -> None:
    def if_on_tensorflow(name: str) -> None:
        if sys.modules[name].backend.backend() == "tensorflow":
            from launcher.internals import keras3, tf_keras

            install((keras3.KerasAdapter if name == "keras" else tf_keras.TfKerasAdapter)(sys.modules[name]))

    for name in ("keras", "tf_keras"):
        # Either of Keras and TensorFlow may import the other, and both must have finished.
        with_tensorflow = functools.partial(if_on_tensorflow, name)
        imports.after(name, functools.partial(imports.after, "tensorflow", with_tensorflow))


def _install_sharing(adapter: "KerasAdapter", membership: Membership | None) -> None:
    from launcher.task.keras import batch_statistics, fusing

    def is_by_worker() -> bool:
        options = membership.spawn if membership else leading.active.options if leading.active else None
        return options is not None and options.batch_statistics == "worker"

    if membership:
        from launcher.task.keras import calls

        calls.Calls(adapter, membership).install()
        vocabularies.install_for(adapter.keras)
    else:
        from launcher.task.keras import lead_calls

        lead_calls.install(adapter)
    batch_statistics.install(adapter.keras, is_by_worker)
    fusing.watch_choices(adapter)


def _share_or_refuse(adapter: "KerasAdapter", membership: Membership | None) -> None:
    """Checks the release against the table. If it lacks a name, a training that should be shared raises.

    With no `membership`, this is the only process that runs the script.
    """
    keras = adapter.keras
    try:
        adapter.sharing.install(lambda: _install_sharing(adapter, membership))
    except MissingError as error:
        reason = f"{keras.__name__} {keras.__version__} or TensorFlow lacks what launch needs: {error}"

        @hooks.around(keras.Model, "fit")
        @hooks.around(keras.Model, "train_on_batch")
        def refuse(original: hooks.Function, model: Any, *args: Any, **kwargs: Any) -> Any:
            is_due = bool(leading.active)
            if membership:
                is_own = model.distribute_strategy is membership.strategy
                is_due = (not adapter.is_legacy) if is_own else membership.is_data_parallel
            if is_due:
                raise RuntimeError(f"{adapter.sharing.loss}: {reason}. {table.SUPPORTED}")
            return original(model, *args, **kwargs)
