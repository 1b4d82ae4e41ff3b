"""The files that a fit's callbacks write, in a snapshot and back."""

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from launcher.data_parallel.snapshots import Snapshot
from launcher.internals.keras3 import is_callback
from launcher.task.keras import renamed_paths, saved_models
from launcher.task.keras.appended_files import AppendedFiles
from launcher.task.keras.callback_state import CallbackStates
from launcher.task.keras.written_files import WrittenFiles


class CallbackFiles:
    def __init__(self) -> None:
        self.models = saved_models.SavedModels()
        self._appended = AppendedFiles()
        self._written = WrittenFiles()

    def on_open(self, path: bytes, mode: str) -> None:
        if "a" in mode:
            self._appended.note(path)
        else:
            self._written.note(path, mode)

    def save(self, snapshot: Snapshot, callbacks: CallbackStates, has_finished: bool) -> Callable[[], None]:
        """Fills the snapshot's fields. What it returns adds the models' contents, and may be called later."""
        self.models.forget_backups(callbacks.all)
        kept = self.models.to_keep(callbacks.kept)
        snapshot.files, snapshot.appended = _logs(callbacks.kept), self._appended.parts()
        snapshot.written, snapshot.updated = self._written.contents(), set(self._written.updated)
        snapshot.stamps = self.models.stamps | dict.fromkeys(kept)
        if has_finished:
            own = self.models.by_own_code(callbacks.kept)
            snapshot.saved = [path for path in own if path not in kept and saved_models.files_of(path)]
        if paths := [*snapshot.written, *snapshot.stamps, *snapshot.appended]:
            snapshot.texts = renamed_paths.parts_of(paths, callbacks.texts())
        models = saved_models.opened(kept)

        def add_models() -> None:
            for path, file in models.items():
                if not file.closed:
                    with file:
                        snapshot.models[path] = file.read()

        for file in models.values():  # A snapshot may give way to a later one before it is encoded.
            weakref.finalize(add_models, file.close)
        if has_finished:  # On NFS, the script could not delete a folder in which a file is open.
            add_models()
        return add_models

    def restore(self, snapshot: Snapshot, callbacks: CallbackStates) -> None:
        renamed = renamed_paths.Renaming(snapshot.texts, callbacks.texts())
        self._written.restore(snapshot, renamed)
        self.models.restore(snapshot, renamed)
        self._appended.restore({renamed(path): part for path, part in snapshot.appended.items()})
        _restore_logs(callbacks.kept, snapshot.files)


def discard_backups(callbacks: Sequence[Any]) -> None:
    """Deletes BackupAndRestore's files, or it would restore a backup that may be another call's."""
    for each in callbacks:
        is_temporary = is_callback(each, "BackupAndRestore") and each.delete_checkpoint
        if is_temporary and tf.io.gfile.exists(folder := os.fspath(each.backup_dir)):
            tf.io.gfile.rmtree(folder)


def _logs(callbacks: Sequence[Any]) -> dict[int, bytes]:
    found = {}
    for at, each in enumerate(callbacks):
        if is_callback(each, "CSVLogger"):
            with contextlib.suppress(tf.errors.OpError), _log_file(each, "rb") as file:
                found[at] = file.read()
    return found


def _restore_logs(callbacks: Sequence[Any], logs: Mapping[int, bytes]) -> None:
    for at, content in logs.items():
        if is_callback(logger := callbacks[at], "CSVLogger"):
            logger.csv_file.close()
            with _log_file(logger, "wb") as file:
                file.write(content)
            logger.csv_file, logger.writer, logger.append_header = _log_file(logger, "a"), None, not content


def _log_file(logger: Any, mode: str) -> Any:
    return tf.io.gfile.GFile(os.fspath(logger.filename), mode)
