"""Files on their way into a folder. They wait beside it, and replace nothing until all have arrived.

One file at a time would not do: a checkpoint's new data with its old index cannot be restored. They wait
under their keys, beside a list of their names, so a later transfer finds what a broken one has brought.
"""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from launcher.records.pipes import write_all
from launcher.records.protocol import Entry, Piece
from launcher.staging.cache import PARTIAL, Cache, mode
from launcher.text import size

_LIST = "list"
_KEY = re.compile(r"([0-9a-f]+-[0-9a-f]+)?")
_MOST_FSYNCS = 200  # Past that, it is quicker to flush the whole disk.
_decode = msgspec.json.Decoder(Entry).decode


class Delivery:
    def __init__(
        self, locate: Callable[[], Path], cache: Cache | None = None, is_durable: bool = False
    ) -> None:
        """`locate` finds the folder, which may move. `is_durable` fsyncs, for a sender that deletes."""
        self._locate, self._cache, self._is_durable = locate, cache, is_durable
        self._open: dict[str, tuple[int, str]] = {}  # by key, the descriptor and path of each partial file
        self._missing = 0  # files that were wanted and are not whole yet
        self._beat: Callable[[], None] = lambda: None
        self.has_begun = False

    @property
    def folder(self) -> Path:
        return self._locate()

    @property
    def _waiting(self) -> Path:
        return _beside(self.folder, "incoming")

    def begin(self, beat: Callable[[], None]) -> None:
        self.pause()
        self.finish_commit()
        self._beat, self._missing, self.has_begun = beat, 0, True
        (self._waiting / _LIST).unlink(missing_ok=True)

    def want(self, entries: Sequence[Entry]) -> list[int | None]:
        """Expects these entries. Returns the offset from which each one's data is needed, or None."""
        if not entries:
            return []
        for entry in entries:
            check(entry)
        waiting = self._waiting
        waiting.parent.mkdir(0o700, parents=True, exist_ok=True)
        waiting.mkdir(0o700, exist_ok=True)
        with open(waiting / _LIST, "ab") as file:
            file.writelines(msgspec.json.encode(entry) + b"\n" for entry in entries)
        offsets = [self._offset(entry, f"{waiting}/{entry.key}") if entry.key else None for entry in entries]
        needs = [each.size - at for each, at in zip(entries, offsets, strict=True) if at is not None]
        self._missing += len(needs)
        self._check_room(sum(needs))
        return offsets

    def write(self, entry: Entry, piece: Piece) -> None:
        whole = f"{self._waiting}/{entry.key}"
        if entry.key not in self._open:
            # A file that comes in one piece needs no other name: if it is cut short, its size shows that.
            shared = None if piece.is_last else self._open_shared_partial(entry)
            path = whole if piece.is_last else whole + PARTIAL
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._open[entry.key] = shared or (os.open(path, flags, mode(entry)), path)
            os.ftruncate(self._open[entry.key][0], 0)
        fd, path = self._open[entry.key]
        if piece.offset != os.fstat(fd).st_size:
            raise OSError(f"a part of {os.fsdecode(entry.name)} was lost on the way")
        write_all(fd, piece.data)
        if piece.is_last:
            if path != whole:  # Rename it under its lock. Our folder may have moved since it was opened.
                os.replace(path if self._is_shared(entry, path) else whole + PARTIAL, whole)
            os.close(self._open.pop(entry.key)[0])
            with contextlib.suppress(PermissionError):  # CIFS may refuse it.
                os.utime(whole, ns=(entry.modified_ns, entry.modified_ns))
            self._missing -= 1
            if self._cache and entry.is_cached:
                self._cache.keep(entry, whole)

    def commit(self, on_placed: Callable[[Entry, str], None] = lambda *_: None) -> None:
        """Moves the received files into the folder, and calls back with each one's path."""
        if self._missing:
            raise OSError("some files were lost on the way")
        if (self._waiting / _LIST).exists():
            if self._is_durable:
                _flush(self._waiting)
            self._waiting.rename(_beside(self.folder, "arrived"))
        self.abandon()
        self.finish_commit(on_placed)

    def finish_commit(self, on_placed: Callable[[Entry, str], None] = lambda *_: None) -> None:
        """Completes a commit, including one that a killed process had begun."""
        if (arrived := _beside(self.folder, "arrived")).exists():
            for entry, path in _place(arrived, self.folder):
                on_placed(entry, path)
                self._beat()
            shutil.rmtree(arrived, ignore_errors=True)

    def salvage(self) -> Path | None:
        """Abandons the delivery, but moves the complete files to a new folder, which it returns."""
        names = (Path(f"{self.folder}.incomplete-{number}") for number in itertools.count(1))
        kept = next(each for each in names if not os.path.lexists(each))
        for entry in _listed(self._waiting):
            if entry.key and _size(path := f"{self._waiting}/{entry.key}") not in (None, entry.size):
                os.unlink(path)
        count = sum(1 for _ in _place(self._waiting, kept))
        self.abandon()
        return kept if count else None

    def pause(self) -> None:
        """Closes the partial files, and keeps them for a later transfer."""
        while self._open:
            os.close(self._open.popitem()[1][0])

    def abandon(self) -> None:
        self.pause()
        shutil.rmtree(self._waiting, ignore_errors=True)
        self.has_begun = False

    def _offset(self, entry: Entry, whole: str) -> int | None:
        self._beat()
        if (found := _size(whole)) == entry.size:
            return None
        if found is not None:
            os.unlink(whole)
        if self._cache and entry.is_cached and self._cache.lend(entry, whole, self._beat):
            return None
        if self._cache and _size(self._cache.path(entry) + PARTIAL):
            partial = self._open_shared_partial(entry)
        elif _size(whole + PARTIAL):
            partial = os.open(whole + PARTIAL, os.O_WRONLY | os.O_APPEND), whole + PARTIAL
        else:
            partial = None
        if partial:
            self._open[entry.key] = partial
        return os.fstat(partial[0]).st_size if partial else 0

    def _is_shared(self, entry: Entry, path: str) -> bool:
        return bool(self._cache and path == self._cache.path(entry) + PARTIAL)

    def _open_shared_partial(self, entry: Entry) -> tuple[int, str] | None:
        """Opens the partial file in the cache, where the next run finds it. None if it is locked."""
        if not self._cache:
            return None
        self._cache.make_room_for(entry)
        path = self._cache.path(entry) + PARTIAL
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode(entry))
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                return fd, path
        os.close(fd)
        return None

    def _check_room(self, needed: int) -> None:
        if self._cache and needed > shutil.disk_usage(self._waiting).free:
            self._cache.prune(days=0)
        # Some file systems say that they have no size at all.
        if (disk := shutil.disk_usage(self._waiting)).total and needed > disk.free:
            raise OSError(
                errno.ENOSPC,
                f"No space left on device: {self._waiting.parent} has {size(disk.free)} free, "
                f"and at least {size(needed)} are still to come",
            )


def check(entry: Entry) -> None:
    if {b"", b".", b".."} & set(entry.name.split(b"/")) or not _KEY.fullmatch(entry.key):
        raise PermissionError(f"{os.fsdecode(entry.name)} lies outside the folder that it is sent to")


def _beside(folder: Path, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{state}")


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def _flush(folder: Path) -> None:
    with os.scandir(folder) as children:
        paths = [each.path for each in itertools.islice(children, _MOST_FSYNCS + 1)]
    if len(paths) <= _MOST_FSYNCS:
        for path in paths:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    elif sys.platform == "linux":
        with open(folder / _LIST, "rb") as file:
            if ctypes.CDLL(None, use_errno=True).syncfs(file.fileno()):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        os.sync()


def _listed(source: Path) -> Iterator[Entry]:
    """The listed entries. A checkpoint's index and `checkpoint` file come after the data that they name."""
    for turn in range(3):
        with contextlib.suppress(FileNotFoundError), open(source / _LIST, "rb") as file:
            yield from (entry for entry in map(_decode, file) if _turn(entry.name) == turn)


def _turn(name: bytes) -> int:
    return 2 if name.rpartition(b"/")[2] == b"checkpoint" else int(name.endswith(b".index"))


def _place(source: Path, root: Path) -> Iterator[tuple[Entry, str]]:
    """Moves the listed files into `root`. One that is not in `source` was moved before, or never came."""
    made = None
    for entry in _listed(source):
        name, waiting = os.fsdecode(entry.name), f"{source}/{entry.key or 'link'}"
        if entry.key and not os.path.exists(waiting):
            continue
        target, is_folder = f"{root}/{name}", not (entry.key or entry.link)
        if (folder := name if is_folder else os.path.dirname(name)) != made:
            _make_folders(root, made := folder)
        if entry.link:
            Path(waiting).unlink(missing_ok=True)
            os.symlink(entry.link, waiting)
        if not is_folder:
            _replace(waiting, target)
        yield entry, target


def _make_folders(root: Path, name: str) -> None:
    root.mkdir(0o700, exist_ok=True)
    for part in Path(name).parts:
        root /= part
        if root.is_symlink() or not root.is_dir():  # Nothing is written through a link.
            root.unlink(missing_ok=True)
            root.mkdir(0o700)


def _replace(source: str, target: str) -> None:
    if os.path.isdir(target) and not os.path.islink(target):
        shutil.rmtree(target)
    os.replace(source, target)
