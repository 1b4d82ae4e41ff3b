"""The models that a fit's callbacks save. The script may load one next, and a later fit may replace it."""

import contextlib
import fnmatch
import glob
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import tensorflow as tf

from launcher.data_parallel.snapshots import Snapshot, Stamp
from launcher.internals.keras3 import is_callback
from launcher.task.keras.renamed_paths import Renaming, absolute, between_fields
from launcher.task.workers import files

_OTHERS_KEPT = 3  # of the models that no ModelCheckpoint saved


class SavedModels:
    def __init__(self) -> None:
        self.stamps: dict[bytes, Stamp] = {}  # by path, the latest last

    def note(self, path: str | bytes) -> bytes:
        self.stamps.pop(path := absolute(os.fsencode(path)), None)
        if stamp := stamp_of(path):  # A CheckpointManager's deletions are told of in the same way.
            self.stamps[path] = stamp
        return path

    def forget_backups(self, callbacks: Sequence[Any]) -> None:
        folders = (each.backup_dir for each in callbacks if is_callback(each, "BackupAndRestore"))
        prefixes = tuple(os.path.join(absolute(os.fsencode(each)), b"") for each in folders)
        self.stamps = {path: stamp for path, stamp in self.stamps.items() if not path.startswith(prefixes)}

    def by_own_code(self, callbacks: Sequence[Any]) -> list[bytes]:
        """The paths of those that no ModelCheckpoint saved."""
        known = {path for each in _checkpoints(callbacks) for path in self._by(each)}
        return [path for path in self.stamps if path not in known]

    def to_keep(self, callbacks: Sequence[Any]) -> list[bytes]:
        """The paths of the few that a snapshot holds whole, such as a ModelCheckpoint's best model."""
        kept = self.by_own_code(callbacks)[-_OTHERS_KEPT:]
        for each in _checkpoints(callbacks):
            kept += self._by(each)[-1:] if each.save_best_only or "{" not in os.fspath(each.filepath) else []
        return [path for path in kept if b"://" not in path]

    def restore(self, snapshot: Snapshot, renamed: Renaming) -> None:
        """Gives each model the path that it has now, and each one that was kept its content of then."""
        for old in snapshot.stamps:
            for file in set(files_of(old)) - snapshot.models.keys():
                copy(file, renamed(file))
        for file, content in snapshot.models.items():
            put(renamed(file), content)
        for old in snapshot.stamps:
            self.note(renamed(old))

    def _by(self, checkpoint: Any) -> list[bytes]:
        pieces = between_fields(absolute(os.fsencode(checkpoint.filepath)))
        return fnmatch.filter(self.stamps, b"*".join(map(glob.escape, pieces)))


def check(snapshot: Snapshot, saved_since: Collection[bytes], has_finished: bool) -> None:
    """Raises a ValueError if a file of that fit cannot be had again, except by training."""
    moved = Renaming(snapshot.texts, {})
    large = {path: each for path, each in snapshot.written.items() if isinstance(each, Stamp)}
    for path in (*snapshot.saved, *(large if has_finished else ())):
        if not (files_of(path) or files_of(moved(path))):
            raise ValueError(f"{os.fsdecode(path)}, which it saved, is gone")
    for path, stamp in (snapshot.stamps | large).items():
        # A fit that was under way may have saved there again itself, and then it will do so once more.
        if stamp and (has_finished or path in saved_since) and stamp_of(path) not in (stamp, None):
            raise ValueError(f"{os.fsdecode(path)}, which it saved, has been replaced")


def files_of(path: bytes) -> list[bytes]:
    """A model is one file, a folder, or the files of a TensorFlow checkpoint that has this prefix."""
    if b"://" in path:
        return [path] if stamp_of(path) else []
    if os.path.isfile(path):
        return [path]
    if os.path.isfile(path + b".index"):
        latest = glob.glob(glob.escape(os.path.join(os.path.dirname(path), b"checkpoint")))
        return [path + b".index", *glob.glob(glob.escape(path) + b".data-*"), *latest]
    return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def opened(paths: Sequence[bytes]) -> dict[bytes, BinaryIO]:
    """The models' files, for reading later. A save replaces a file, so an open one keeps its content."""
    found: dict[bytes, BinaryIO] = {}
    for file in {file for path in paths for file in files_of(path)}:
        with contextlib.suppress(OSError):
            found[file] = open(file, "rb", buffering=0)  # noqa: SIM115
    return found


def copy(old: bytes, new: bytes) -> None:
    """Does nothing if the file is gone: the script has deleted it, or its host is lost."""
    is_same = old == new or os.path.realpath(old) == os.path.realpath(new)
    if not is_same and tf.io.gfile.exists(old):
        tf.io.gfile.makedirs(os.path.dirname(new))
        tf.io.gfile.copy(old, new, overwrite=True)


def put(file: bytes, content: bytes) -> None:
    path = Path(os.fsdecode(file))
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(str(path), lambda to: Path(to).write_bytes(content))


def _checkpoints(callbacks: Sequence[Any]) -> list[Any]:
    return [each for each in callbacks if is_callback(each, "ModelCheckpoint")]


def stamp_of(path: bytes) -> Stamp | None:
    with contextlib.suppress(OSError, IndexError, tf.errors.OpError):
        if b"://" in path:
            remote = tf.io.gfile.stat(path + b".index" if tf.io.gfile.exists(path + b".index") else path)
            return Stamp(remote.length, remote.mtime_nsec)
        status = os.stat(files_of(path)[0])
        return Stamp(status.st_size, status.st_mtime_ns)
    return None
