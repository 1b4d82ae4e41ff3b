"""A stand-in for the disk, made of links to the user's files, so that a trial has somewhere to write.

This only lets a script work: Landlock is what refuses a write through a link. A link gives way to a copy when
Python or h5py is about to write there. Other writers give no such sign, so small files near the job are
copied at the start.
"""

import collections
import contextlib
import errno
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from launcher.internals import hooks
from launcher.task import imports

_SMALL_BYTES, _MOST_BYTES = 1 << 24, 1 << 27
_MOST_IN_FOLDER, _MOST_ENTRIES = 500, 5000  # A larger folder is taken for data, and stays one link.
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# The events that change a folder, and which of their arguments are paths in it.
_ENTRY_EVENTS = {
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
}


class _Thread(threading.local):
    is_busy = False


class Mirror:
    def __init__(self, folder: Path) -> None:
        self._root, self._thread = folder / "mirror", _Thread()

    def of(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def create(self, folders: list[Path]) -> None:
        """Makes the mirror, with copies of the small files in and below `folders`."""
        self._root.symlink_to("/")
        self._make_writable(self.of(Path(os.path.expanduser("~")).absolute()))
        for folder in folders:
            self._own(self.of(folder))
        waiting, entries, size = collections.deque(map(self.of, dict.fromkeys(folders))), 0, 0
        while waiting and entries < _MOST_ENTRIES:
            for entry in filter(self._is_link, sorted(waiting.popleft().iterdir())):
                entries += 1
                with contextlib.suppress(OSError):
                    if entry.is_dir() and not entry.name.startswith(".") and _is_small(entry):
                        self._replace_link(entry)
                        waiting.append(entry)
                    elif entry.is_file() and entry.stat().st_size < min(_SMALL_BYTES, _MOST_BYTES - size):
                        size += entry.stat().st_size
                        self._replace_link(entry)

    def enter(self, cwd: Path) -> None:
        temporary = self._root.with_name("tmp")
        temporary.mkdir(exist_ok=True)
        os.chdir(self.of(cwd))
        home = self.of(Path(os.path.expanduser("~")).absolute())
        os.environ.update(PWD=os.getcwd(), HOME=str(home), TMPDIR=str(temporary))
        tempfile.tempdir = None
        sys.addaudithook(self._hear)
        imports.after("h5py", self._watch_h5py)

    def argument(self, word: str) -> str:
        """Turns an argument that is an absolute, writable path into the same path in the mirror."""
        option, value = word.split("=", 1) if "=" in word and not word.startswith("/") else ("", word)
        if not value.startswith("/") or value.startswith(("//", "/dev/", "/proc/")):
            return word
        nearest = next(filter(os.path.exists, (Path(value), *Path(value).parents)))
        if not (nearest.name and os.access(nearest, os.W_OK)):
            return word
        folder = nearest if nearest.is_dir() and _is_small(nearest) else nearest.parent
        self._make_writable(self.of(folder if nearest == Path(value) or not nearest.is_dir() else nearest))
        return f"{option}{'=' * bool(option)}{self._root}{value}"

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self._make_writable(arguments[0], keeps=not arguments[2] & os.O_TRUNC)
        elif event in ("sqlite3.connect", "os.truncate", "os.chdir", "shutil.rmtree"):
            self._make_writable(arguments[0])
        elif event in _ENTRY_EVENTS and arguments[-1] in (-1, None):  # Or it is relative to a descriptor.
            for at in _ENTRY_EVENTS[event]:
                self._make_writable(os.path.dirname(arguments[at]) or ".")
            if event == "os.rmdir":
                self._make_writable(arguments[0])

    def _watch_h5py(self) -> None:
        @hooks.around(sys.modules["h5py"].File, "__init__")
        def open_file(
            original: hooks.Function, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
        ) -> None:
            if mode != "r":
                self._make_writable(name, keeps=mode != "w")
            original(file, name, mode, *args, **kwargs)

    def _make_writable(self, path: object, keeps: bool = True) -> None:
        if self._thread.is_busy or not isinstance(path, str | bytes | os.PathLike):
            return
        self._thread.is_busy = True
        try:
            with contextlib.suppress(OSError, ValueError):  # The call itself then says what is wrong.
                self._own(Path(os.path.abspath(os.fsdecode(path))), keeps)
        finally:
            self._thread.is_busy = False

    def _own(self, path: Path, keeps: bool = True, hops: int = 20) -> None:
        """Replaces each of our links on the way to a path with a real folder or a copy."""
        for each in (*reversed(path.parents), path):
            if not (each.is_relative_to(self._root) and each.is_symlink()):
                continue
            if self._is_link(each):
                self._replace_link(each, keeps, path.relative_to(each).parts[:1])
            elif not hops:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:  # It is one of the user's.
                target = os.path.normpath(each.parent / each.readlink() / path.relative_to(each))
                self._own(Path(target), keeps, hops - 1)
                return

    def _is_link(self, path: Path) -> bool:
        """Whether it is one of our links, which lead out of the mirror. The user's links stay inside it."""
        if not path.is_symlink():
            return False
        return (target := path.readlink()).is_absolute() and not target.is_relative_to(self._root)

    def _replace_link(self, link: Path, keeps: bool = True, known: tuple[str, ...] = ()) -> None:
        """Replaces a link with a copy or a folder of links. `known` lists a folder that cannot be read."""
        real, new = link.readlink(), self._root.with_name(f"new-{os.getpid()}-{threading.get_ident()}")
        if real.is_dir():
            names = os.listdir(real) if os.access(real, os.R_OK) or not known else known
            new.mkdir()
            for entry in (real / name for name in names):
                target = entry.readlink() if (is_users := os.path.islink(entry)) else entry
                (new / entry.name).symlink_to(
                    self.of(target) if is_users and target.is_absolute() else target
                )
            link.unlink()
        elif not real.is_file():
            return
        elif keeps:
            shutil.copy2(real, new)
        else:
            new.touch()
        new.rename(link)


def _is_small(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return all(count < _MOST_IN_FOLDER for count, _ in enumerate(entries))
