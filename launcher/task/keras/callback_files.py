"""The files of Keras's own callbacks in a snapshot: CSV logs and best models."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from launcher.internals.keras3 import is_callback
from launcher.task.workers import files


class CallbackFiles:
    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks

    @property
    def bests(self) -> list[Any]:
        return [each.best for each in self._callbacks if _saves_best(each)]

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

    def restore(self, kept: Mapping[int, bytes]) -> None:
        for at, content in kept.items():
            if is_callback(callback := self._callbacks[at], "CSVLogger"):
                _restore_log(callback, content)
            elif (path := _best_path(callback)) and not os.path.exists(path):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(path, lambda to, content=content: Path(to).write_bytes(content))  # type: ignore[misc]


def discard_backups(callbacks: Sequence[Any]) -> None:
    """Deletes BackupAndRestore's files, or it would restore a backup that may be another call's."""
    for each in callbacks:
        is_temporary = is_callback(each, "BackupAndRestore") and each.delete_checkpoint
        if is_temporary and tf.io.gfile.exists(folder := os.fspath(each.backup_dir)):
            tf.io.gfile.rmtree(folder)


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
