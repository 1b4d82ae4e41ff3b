"""The lines that callbacks append to files. A script that starts again often empties those files first."""

import contextlib
import os
from collections.abc import Mapping

from launcher.data_parallel.snapshots import Appended

_MOST_BYTES, _MOST_FILES = 1 << 26, 100


class AppendedFiles:
    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}  # by path: its length before this fit's first line

    def note(self, path: bytes) -> None:
        if len(self._offsets) < _MOST_FILES:
            self._offsets.setdefault(path, os.path.getsize(path))

    def parts(self) -> dict[bytes, Appended]:
        found = {}
        for path, offset in list(self._offsets.items()):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if offset < file.seek(0, os.SEEK_END) <= offset + _MOST_BYTES:
                    file.seek(offset)
                    found[path] = Appended(offset, file.read())
        return found

    def restore(self, parts: Mapping[bytes, Appended]) -> None:
        """Appends what is missing. No line of an earlier start is removed, since it may be another run's."""
        for path, (offset, data) in parts.items():
            with contextlib.suppress(OSError), open(path, "a+b") as file:
                # The callbacks have just begun the snapshot's epoch again, and `data` has those lines too.
                end = file.seek(file.truncate(self._offsets[path]) if path in self._offsets else file.tell())
                file.seek(offset)
                kept = file.read(len(data))
                is_kept = bool(kept) and data.startswith(kept)
                file.write(data[len(kept) :] if is_kept else data)
                self._offsets[path] = offset if is_kept else end
