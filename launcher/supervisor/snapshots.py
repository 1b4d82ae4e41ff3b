"""The lead's snapshots, kept in the run folder, where they outlive its host."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.records.events import Message
from launcher.records.protocol import LoadSnapshot, SaveSnapshot
from launcher.run_folder import RunFolder, private

_PIECE_BYTES = 96_000  # An agent tells a task no more at once than its socket holds.
# The snapshots of earlier calls of `fit` are deleted past either of these limits.
_MOST_BYTES, _MOST_FILES = 4 * 10**9, 1000


class Snapshots:
    """One file for each call of `fit`. A slow disk must not hold up the loop, so a thread does the work."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._thread = folder, ThreadPoolExecutor(1)
        self._partial_name = "partial"

    def take(self, message: SaveSnapshot | LoadSnapshot, reply: Callable[[Message], None]) -> None:
        self._thread.submit(
            lambda: reply(self._load(message) if isinstance(message, LoadSnapshot) else self._save(message))
        )

    def close(self, are_needed: bool) -> None:
        self._thread.shutdown()
        self._remove_partial()
        if not are_needed:
            shutil.rmtree(self._folder.snapshots, ignore_errors=True)

    @property
    def _partial(self) -> Path:
        """Found anew each time, since the run folder may be renamed."""
        return self._folder.snapshots / self._partial_name

    def _remove_partial(self) -> None:
        with contextlib.suppress(OSError):
            for path in self._folder.snapshots.glob("partial*"):  # A killed launcher may have left one.
                path.unlink()

    def _path(self, number: int) -> Path:
        return self._folder.snapshots / f"fit-{number}.msgpack"

    def _save(self, piece: SaveSnapshot) -> SaveSnapshot:
        answer = SaveSnapshot(piece.number, piece.offset, task=piece.task)
        try:
            if not piece.offset:
                self._remove_partial()
                self._folder.snapshots.mkdir(0o700, exist_ok=True)
                # No other disk has a file of this name, and no earlier lead still writes to it.
                self._partial_name = f"partial-{uuid.uuid4().hex}"
                answer.path = os.path.abspath(self._partial)
            with open(self._partial, "r+b" if piece.offset else "wb", opener=private) as file:
                if file.seek(0, os.SEEK_END) != piece.offset:
                    raise OSError(errno.EIO, "a part of it is missing")
                file.write(piece.data)
                if piece.is_last:
                    file.flush()
                    os.fsync(file.fileno())
            if piece.is_last:
                self._prune(self._partial.replace(self._path(piece.number)))
        except OSError as error:
            answer.problem = error.strerror or repr(error)
            self._remove_partial()
        return answer

    def _load(self, wanted: LoadSnapshot) -> LoadSnapshot:
        with contextlib.suppress(OSError), self._path(wanted.number).open("rb") as file:
            file.seek(wanted.offset)
            wanted.data = file.read(_PIECE_BYTES)
        return wanted

    def _prune(self, newest: Path) -> None:
        others = [(path.stat(), path) for path in newest.parent.iterdir() if path != newest]
        total = 0
        for count, (status, path) in enumerate(sorted(others, key=lambda pair: -pair[0].st_mtime_ns), 1):
            if (total := total + status.st_size) > _MOST_BYTES or count >= _MOST_FILES:
                path.unlink()
