"""Shortening a worker's wait for its chief. Started together, it asks too early and would sleep 30 s."""

from typing import Any

from launcher.internals import table
from launcher.internals.hooks import Function
from launcher.task.tracing.pace import untimed


def install() -> None:
    from launcher.internals.tensorflow import shorten_recovery_wait

    @table.WAIT_FOR_SESSION.around
    def wait_for_chief(original: Function, manager: Any, *args: Any, **kwargs: Any) -> Any:
        shorten_recovery_wait(manager)
        with untimed():  # Asking whether the chief is ready is no step of the job's.
            return original(manager, *args, **kwargs)
