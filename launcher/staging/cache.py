"""The files that a host keeps from one run to the next, so that they are not sent again.

A stage gets a hard link, which takes no room and no time. While one stage has that link, the others get
copies, so no run can change another's files. Where there are no hard links, nothing is kept.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from launcher.records.protocol import Entry

KEPT_DAYS = 7  # after its last use
PARTIAL = ".partial"
_COPIED_AT_ONCE = 1 << 22


def mode(entry: Entry) -> int:
    return 0o700 if entry.executable else 0o600


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, entry: Entry) -> str:
        return f"{self.folder}/{entry.key[:2]}/{entry.key}"

    def make_room_for(self, entry: Entry) -> None:
        self.folder.mkdir(0o700, exist_ok=True)
        (self.folder / entry.key[:2]).mkdir(0o700, exist_ok=True)

    def keep(self, entry: Entry, path: str) -> None:
        with contextlib.suppress(OSError):
            try:
                os.link(path, self.path(entry))
            except FileNotFoundError:
                self.make_room_for(entry)
                os.link(path, self.path(entry))

    def holds(self, entry: Entry, path: str) -> bool:
        """Whether `path` is a hard link to the cached file."""
        with contextlib.suppress(OSError):
            return os.path.samestat(os.stat(self.path(entry)), os.lstat(path))
        return False

    def lend(self, entry: Entry, target: str, beat: Callable[[], None]) -> bool:
        """Links or copies the cached file to `target`. Returns False if the cache does not have it."""
        own = self.path(entry)
        try:
            if not _is_intact(status := os.stat(own), entry):
                os.unlink(own)
                return False
            if status.st_nlink == 1:
                os.link(own, target)
                if os.stat(own).st_nlink == 2:  # Otherwise another run has just linked it too.
                    return True
                os.unlink(target)
            _copy(own, target, entry, beat)
            if _is_intact(os.stat(own), entry):
                return True
        except OSError:
            pass
        with contextlib.suppress(FileNotFoundError):
            os.unlink(target)
        return False

    def forget(self, inodes: Collection[int]) -> None:
        """Drops the files that a job has written to. It may have restored their mtimes."""
        for files in self._buckets() if inodes else ():
            for path, status in files:
                if status.st_ino in inodes:
                    _remove(path)

    def prune(self, days: float = KEPT_DAYS) -> None:
        """Drops unused files that are old or have a later version. Each new link renews the ctime."""
        for files in self._buckets():
            sources = set()
            for path, status in sorted(files, key=lambda file: -file[1].st_ctime_ns):
                source = path if path.endswith(PARTIAL) else path.rpartition("-")[0]
                age_s = time.time() - status.st_ctime
                is_old = age_s > max(days * 86_400, 60 * path.endswith(PARTIAL))
                if status.st_nlink == 1 and (is_old or source in sources):
                    _remove(path)
                sources.add(source)

    def _buckets(self) -> Iterator[list[tuple[str, os.stat_result]]]:
        for bucket in self.folder.glob("??"):
            with contextlib.suppress(OSError), os.scandir(bucket) as files:  # Another run may be pruning.
                yield [(each.path, each.stat()) for each in files]


def _is_intact(status: os.stat_result, entry: Entry) -> bool:
    """Whether no job has changed the file through its link. Some disks keep whole seconds only."""
    times = (entry.modified_ns, entry.modified_ns // 10**9 * 10**9)
    is_alike = status.st_size == entry.size and status.st_mode & 0o700 == mode(entry)
    return is_alike and status.st_mtime_ns in times


def _copy(source: str, target: str, entry: Entry, beat: Callable[[], None]) -> None:
    with (
        open(source, "rb") as old,
        open(target, "xb", opener=lambda path, flags: os.open(path, flags, mode(entry))) as new,
    ):
        while data := old.read(min(entry.size, _COPIED_AT_ONCE)):
            new.write(data)
            beat()
    os.utime(target, ns=(entry.modified_ns, entry.modified_ns))


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
