"""Noticing a loop of the script's own that cannot be shared, since the script runs on every worker."""

from typing import Any

from launcher.internals.hooks import Function, around
from launcher.task.workers.membership import Membership


def install(membership: Membership) -> None:
    import tensorflow as tf

    @around(tf.GradientTape, "gradient")
    def gradient(original: Function, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        is_unshared = not (membership.strategy or membership.keras_calls)
        if is_unshared and any(hasattr(source, "assign") for source in tf.nest.flatten(sources)):
            membership.notices.training("own loop")
        return original(tape, target, sources, *args, **kwargs)
