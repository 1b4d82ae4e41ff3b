"""Where a host that does not share our disk keeps its copy of the job and its run folder."""

import contextlib
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from launcher.records.protocol import Entry, Piece
from launcher.staging import delivery, listing
from launcher.staging.cache import KEPT_DAYS, Cache
from launcher.staging.hashed_set import HashedSet

_SEALED, _SEALING = ".sealed", ".sealing"
_REMOVED = ".removed-"


def home() -> Path:
    """The folder of this user's stages on this host."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tf-launch")


class Stage:
    """A run's folder on one host. It outlasts attempts, and is removed only if no output would be lost."""

    def __init__(self, run_id: str, is_lasting: bool = True, path: str = "") -> None:
        """`path` names the stage that the run has used on this host before, if any."""
        self.path = Path(path or home() / f"{run_id}-{socket.gethostname()}")  # Homes may be shared.
        self._cache = Cache(self.path.parent / "files") if is_lasting else None
        self._delivery = delivery.Delivery(lambda: self.path, self._cache)
        # Each path with its stamp when we had written it: the job's copy, and an earlier attempt's output.
        self._sent, self._lent = HashedSet(), HashedSet()
        self._written_to: set[int] = set()  # inodes that the cache may have too
        with contextlib.suppress(OSError, ValueError, TypeError):
            if isinstance(sealed := json.loads((self.path / _SEALED).read_bytes()), dict):  # 0.2's format
                for each in sealed.items():
                    self._sent.add(" ".join(each))
            else:
                self._sent, self._lent = map(HashedSet, sealed)

    @property
    def is_filled(self) -> bool:
        return (self.path / _SEALED).exists()

    def begin(self, beat: Callable[[], None]) -> None:
        self._delivery.begin(beat)

    def want(self, entries: Sequence[Entry]) -> list[int | None]:
        is_filled = self.is_filled
        is_new = [not (is_filled and self._is_there(entry)) for entry in entries]
        offsets = iter(self._delivery.want([each for each, new in zip(entries, is_new, strict=True) if new]))
        return [next(offsets) if new else None for new in is_new]

    def write(self, entry: Entry, piece: Piece) -> None:
        self._delivery.write(entry, piece)

    def commit(self) -> None:
        """Puts what has arrived in place. What is written later is output."""

        def note(entry: Entry, path: str) -> None:
            (self._lent if entry.is_output else self._sent).add(_mark(path, os.lstat(path)))

        self._delivery.commit(note)
        self._seal()

    def make(self, *folders: Path) -> None:
        """Makes those of the folders that lie in the stage, and records them as sent, not as output."""
        for folder in (each for each in folders if each.is_relative_to(self.path)):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._sent.add(_mark(str(folder), folder.lstat()))
        self._seal()

    def output(self) -> Iterator[listing.Item]:
        for name, status in listing.below(self.path) if self.is_filled else ():
            mark = _mark(path := f"{self.path}/{name}", status)
            if (is_lent := mark in self._lent) or not (mark in self._sent or name in (_SEALED, _SEALING)):
                item = listing.item(path, name, status)
                item.entry.is_unchanged = is_lent
                if item.entry.key and status.st_nlink > 1:
                    self._written_to.add(status.st_ino)
                yield item

    def tidy_up(self) -> None:
        """Removes what earlier runs have left and no longer need."""
        for removed in self.path.parent.glob(f"{_REMOVED}*"):
            shutil.rmtree(removed, ignore_errors=True)
        for waiting in self.path.parent.glob(".*.incoming"):  # Of an agent that was killed in mid-transfer.
            with contextlib.suppress(OSError):
                if time.time() - waiting.stat().st_mtime > KEPT_DAYS * 86_400:
                    shutil.rmtree(waiting)
        if self._cache:
            self._cache.prune()

    def remove(self, unless_needed: bool = False) -> None:
        if self._delivery.has_begun:
            self._delivery.abandon()
        if unless_needed and next(self.output(), None):
            return
        if self._cache:
            self._cache.forget(self._written_to)
        # It is renamed first, so that half a stage is never taken for a whole one.
        with contextlib.suppress(OSError):
            removed = self.path.rename(self.path.with_name(_REMOVED + os.urandom(8).hex()))
            shutil.rmtree(removed, ignore_errors=True)

    def _seal(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        (self.path / _SEALING).write_text(json.dumps([list(self._sent.hashes), list(self._lent.hashes)]))
        (self.path / _SEALING).replace(self.path / _SEALED)

    def _is_there(self, entry: Entry) -> bool:
        """Whether an entry is not needed: the stage has it, or it would replace the job's output."""
        delivery.check(entry)
        path = str(self.path)
        *folders, last = os.fsdecode(entry.name).split("/")
        for folder in folders:
            if os.path.islink(path := f"{path}/{folder}") or not os.path.isdir(path):
                return self._is_output(path)
        path = f"{path}/{last}"
        return self._is_output(path) or bool(entry.key and self._cache and self._cache.holds(entry, path))

    def _is_output(self, path: str) -> bool:
        return os.path.lexists(path) and _mark(path, os.lstat(path)) not in self._sent


def _mark(path: str, status: os.stat_result) -> str:
    return f"{path} {listing.stamp(status)}"
