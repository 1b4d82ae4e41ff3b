"""Keras 3 and tf-keras inside a task: their steps are timed, and their work is shared among the workers."""

import functools
import sys
from typing import Any

from launcher.task import hooks, imports
from launcher.task.keras import timing
from launcher.task.tracing.steps import Recorder
from launcher.task.workers.membership import Membership


def install_on_import(recorder: Recorder, membership: Membership) -> None:
    def install(name: str) -> None:
        keras: Any = sys.modules[name]
        if keras.backend.backend() != "tensorflow":
            return
        if membership.role.has_peers:
            from launcher.task.keras import calls

            calls.install(keras, membership)
        hooks.install_optional(
            membership.channel,
            "Keras's steps are not named",
            lambda: timing.install(keras, recorder, membership),
        )

    for name in ("keras", "tf_keras"):
        # Either of Keras and TensorFlow may import the other, and both must be whole.
        imports.after(name, functools.partial(imports.after, "tensorflow", functools.partial(install, name)))
