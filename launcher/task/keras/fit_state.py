"""The state of a `fit` between two steps: variables, callbacks and their files, and random numbers."""

import collections
import contextlib
import os
import random
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.data_parallel import snapshots
from launcher.data_parallel.snapshots import Snapshot
from launcher.data_parallel.step import captured_variables
from launcher.internals.keras3 import KerasAdapter, choose_direction, is_callback, is_progress_bar
from launcher.task.workers import files

_BEGIN_AFRESH = ("TensorBoard", "BackupAndRestore")


def variables(adapter: KerasAdapter, model: Any, graphs: Sequence[Any]) -> dict[str, Any]:
    """The model's variables, and all others that its training step uses, such as the state of a seed."""
    found = {
        f"{owner or 'weights'} {index}": each for (owner, index), each in adapter.variables(model).items()
    }
    owned = set(map(id, found.values()))
    others = {id(each): each for graph in graphs[:1] for each in captured_variables(graph).values()}
    unowned = (each for key, each in others.items() if key not in owned)
    return found | {f"other {at}": each for at, each in enumerate(unowned)}


def restore_variables(own: dict[str, Any], snapshot: Snapshot) -> None:
    for name, array in snapshot.variables.items():
        if name.startswith("metrics") and name not in own:  # Keras resets it before its next use.
            continue
        if name not in own or not own[name].shape.is_compatible_with(array.shape):
            raise RuntimeError(
                f"this fit cannot go on from its snapshot: the model has changed ({name}). Start a new run"
            )
        own[name].assign(array.value())


def random_state() -> bytes:
    return snapshots.encode_plain((random.getstate(), np.random.get_state())) or b""


def restore_random_state(state: bytes) -> None:
    if state:
        of_python, of_numpy = snapshots.decode_plain(state)
        random.setstate(of_python)
        np.random.set_state(of_numpy)


class CallbackStates:
    """What callbacks have changed since training began. Nothing else is kept, so new settings count."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = [
            each for each in callbacks if not (is_progress_bar(each) or is_callback(each, *_BEGIN_AFRESH))
        ]
        self._first = [
            {name: zlib.crc32(data) for name, data in _plain(each).items()} for each in self._callbacks
        ]

    @property
    def bests(self) -> list[Any]:
        return [each.best for each in self._callbacks if _saves_best(each)]

    def attributes(self) -> list[dict[str, bytes]]:
        return [
            {name: data for name, data in _plain(each).items() if zlib.crc32(data) != first.get(name)}
            for each, first in zip(self._callbacks, self._first, strict=True)
        ]

    def logs(self) -> dict[int, bytes]:
        return _read(
            {at: each.filename for at, each in enumerate(self._callbacks) if is_callback(each, "CSVLogger")}
        )

    def best_models(self) -> dict[int, bytes]:
        """The files of the best models so far, which could be lost with a host or with its folder."""
        return _read({at: path for at, each in enumerate(self._callbacks) if (path := _best_path(each))})

    def is_checkpoint(self, path: str) -> bool:
        paths = (os.fspath(each.filepath) for each in self._callbacks if is_callback(each, "ModelCheckpoint"))
        return any(path.startswith(each.partition("{")[0]) for each in paths)

    def restore(self, snapshot: Snapshot) -> None:
        for at, (callback, attributes) in enumerate(zip(self._callbacks, snapshot.callbacks, strict=True)):
            if attributes:
                choose_direction(callback)
            for name, data in attributes.items():
                _assign(callback, name, snapshots.decode_plain(data))
            if at in snapshot.files and is_callback(callback, "CSVLogger"):
                _restore_log(callback, snapshot.files[at])
            elif at in snapshot.files and (path := _best_path(callback)) and not os.path.exists(path):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(path, lambda to, at=at: Path(to).write_bytes(snapshot.files[at]))  # type: ignore[misc]


def discard_backups(callbacks: Sequence[Any]) -> None:
    """Deletes BackupAndRestore's files, or it would restore a backup that may be another call's."""
    for each in callbacks:
        is_temporary = is_callback(each, "BackupAndRestore") and each.delete_checkpoint
        if is_temporary and tf.io.gfile.exists(folder := os.fspath(each.backup_dir)):
            tf.io.gfile.rmtree(folder)


def _plain(callback: Any) -> dict[str, bytes]:
    encoded = (
        (name, snapshots.encode_plain(each)) for name, each in vars(callback).items() if name != "params"
    )
    return {name: data for name, data in encoded if data is not None}


def _assign(callback: Any, name: str, value: Any) -> None:
    """Sets an attribute, in place where that is possible, since the script may hold the same list."""
    own = vars(callback).get(name)
    if isinstance(own, list | collections.deque) and type(own) is type(value):
        own.clear()
        own.extend(value)
    elif isinstance(own, dict | set) and isinstance(value, dict | set) and isinstance(own, type(value)):
        own.clear()
        own.update(value)
    else:
        vars(callback)[name] = value


def _saves_best(callback: Any) -> bool:
    return is_callback(callback, "ModelCheckpoint") and bool(callback.save_best_only)


def _best_path(callback: Any) -> str | None:
    return path if _saves_best(callback) and "{" not in (path := os.fspath(callback.filepath)) else None


def _read(paths: dict[int, Any]) -> dict[int, bytes]:
    found = {}
    for at, path in paths.items():
        with contextlib.suppress(tf.errors.OpError), tf.io.gfile.GFile(os.fspath(path), "rb") as file:
            found[at] = file.read()
    return found


def _restore_log(logger: Any, content: bytes) -> None:
    logger.csv_file.close()
    with tf.io.gfile.GFile(os.fspath(logger.filename), "wb") as file:
        file.write(content)
    logger.csv_file, logger.writer = tf.io.gfile.GFile(os.fspath(logger.filename), "a"), None
    logger.append_header = not content
