"""Saving a model or its weights once for each disk, and atomically."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from launcher.internals import hooks, table
from launcher.internals.hooks import Function
from launcher.internals.keras3 import KerasAdapter
from launcher.task.workers import files

View = Callable[[Any], contextlib.AbstractContextManager[None]]


def install(
    adapter: KerasAdapter,
    shared_files: Callable[[], files.SharedFiles | None],
    has_strategy: Callable[[], bool],
    view: View,
) -> None:
    def save(in_place: bool, original: Function, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        (_, model), (name, path), *_ = call.arguments.items()
        shared, is_path = shared_files(), isinstance(path, str | os.PathLike) and tf.executing_eagerly()
        if not (shared and is_path) or shared.is_writing:
            return original(*args, **kwargs)
        path, results = os.fspath(path), [None]

        def write(to: str) -> None:
            call.arguments[name] = to
            results.append(original(*call.args, **call.kwargs))

        # A SavedModel or a checkpoint has its path in it or in a file beside it.
        is_movable = not in_place and (not adapter.is_legacy or path.endswith((".h5", ".hdf5", ".keras")))
        is_movable &= call.arguments.get("overwrite", True) or not adapter.is_legacy
        # These need every worker of a strategy, since reading a variable may be an all-reduce.
        if has_strategy() and (adapter.is_legacy or name != "filepath"):
            if not is_movable:
                return original(*args, **kwargs)  # workers/checkpoints.py sees to its variables.
            shared.write_together(path, write)
        else:
            writer = functools.partial(files.write_atomically, write=write) if is_movable else write
            with view(model):
                shared.write_once(path, lambda: writer(path))
        return results[-1]

    if not adapter.is_legacy:
        _patch_file_utils()
    for saver in adapter.savers:
        saver.around(functools.partial(save, False))
    for owner, name in ((adapter.keras.Model, "export"), (tf.saved_model, "save")):
        hooks.around(owner, name)(functools.partial(save, True))


def _patch_file_utils() -> None:
    @table.KERAS_MAKEDIRS.around
    def makedirs(original: Function, path: Any) -> None:
        """Tolerates a folder that another worker has made since Keras looked for it."""
        try:
            original(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise

    @table.KERAS_OPEN_FILE.around
    def open_file(original: Function, path: Any, mode: str = "r") -> Any:
        """Writes BackupAndRestore's epoch atomically, or a kill would leave a backup that cannot be read."""
        if mode == "w" and os.path.basename(path) == "training_metadata.json" and "://" not in str(path):
            return _renamed_when_whole(original, os.fspath(path))
        return original(path, mode)


@contextlib.contextmanager
def _renamed_when_whole(open_file: Function, path: str) -> Any:
    with open_file(f"{path}.partial", "w") as file:
        yield file
    files.move(Path(f"{path}.partial"), Path(path))
