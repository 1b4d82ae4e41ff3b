"""Keras 3 and tf-keras inside a task: their steps are timed, and their work is shared among the workers."""

import functools
import sys
from typing import Any

from launcher.task import hooks, imports
from launcher.task.keras import timing
from launcher.task.tracing.recorder import Recorder
from launcher.task.workers.membership import Membership

_SUPPORTED = "Use TensorFlow 2.16 to 2.22, with Keras 3.0 to 3.16"


def install_on_import(recorder: Recorder, membership: Membership) -> None:
    def install(name: str) -> None:
        keras: Any = sys.modules[name]
        if keras.backend.backend() != "tensorflow":
            return
        if membership.role.has_peers:
            _share_or_refuse(keras, membership)
        hooks.install_optional(
            membership.channel,
            "Keras's steps are not named",
            lambda: timing.install(keras, recorder, membership),
        )

    for name in ("keras", "tf_keras"):
        # Either of Keras and TensorFlow may import the other, and both must be whole.
        imports.after(name, functools.partial(imports.after, "tensorflow", functools.partial(install, name)))


def _share_or_refuse(keras: Any, membership: Membership) -> None:
    """Results depend on these hooks, so without them a training that should be shared does not start."""
    is_legacy = keras.__name__ == "tf_keras"
    try:
        from launcher.task.keras import calls, flavours

        flavour = (flavours.LegacyFlavour if is_legacy else flavours.Flavour)(keras)
        hooks.install(calls.Calls(flavour, membership).install)
    except hooks.MISSING as error:
        reason = f"{keras.__name__} {keras.__version__} or TensorFlow lacks what launch needs: {error}"

        @hooks.around(keras.Model, "fit")
        @hooks.around(keras.Model, "train_on_batch")
        def refuse(original: hooks.Function, model: Any, *args: Any, **kwargs: Any) -> Any:
            is_own = model.distribute_strategy is membership.strategy
            if (not is_legacy) if is_own else membership.is_data_parallel:
                raise RuntimeError(f"cannot train on several workers: {reason}. {_SUPPORTED}")
            return original(model, *args, **kwargs)
