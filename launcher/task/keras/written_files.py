"""The files that a fit's callbacks write whole with `open`, such as plots and predictions."""

import collections
import contextlib
import os
from pathlib import Path

from launcher.data_parallel.snapshots import Snapshot, Stamp
from launcher.task.keras import saved_models
from launcher.task.keras.renamed_paths import Renaming

_MOST_NOTED, _MOST_KEPT, _MOST_KEPT_BYTES = 10_000, 1000, 1 << 24


class WrittenFiles:
    def __init__(self) -> None:
        self._paths: dict[bytes, None] = {}  # in order
        self._lately_read: collections.deque[bytes] = collections.deque(maxlen=100)
        self.updated: set[bytes] = set()  # read before they were written, so others may write them too

    def note(self, path: bytes, mode: str) -> None:
        if "r" in mode:
            self._lately_read.append(path)
        elif path in self._paths or len(self._paths) < _MOST_NOTED:
            self._paths[path] = None
            if path in self._lately_read:
                self.updated.add(path)

    def contents(self) -> dict[bytes, bytes | Stamp]:
        """The files that are still there. The earlier ones that pass the limits have only a stamp."""
        found: dict[bytes, bytes | Stamp] = {}
        left = _MOST_KEPT_BYTES
        for path in reversed(list(self._paths)):
            with contextlib.suppress(OSError):
                if stamp := saved_models.stamp_of(path):
                    is_kept = stamp.size <= left and len(found) < _MOST_KEPT
                    found[path] = Path(os.fsdecode(path)).read_bytes() if is_kept else stamp
                    left -= stamp.size * is_kept
        return dict(reversed(found.items()))

    def restore(self, snapshot: Snapshot, renamed: Renaming) -> None:
        for old, content in snapshot.written.items():
            self._paths[new := renamed(old)] = None
            if old in snapshot.updated:
                self.updated.add(new)
            if new in self.updated and os.path.exists(new):
                continue
            if isinstance(content, bytes):
                saved_models.put(new, content)
            else:
                saved_models.copy(old, new)
