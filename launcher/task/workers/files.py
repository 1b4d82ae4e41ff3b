"""A file that every worker sets out to write is written once for each disk, and whole."""

import collections
import contextlib
import glob
import os
import shutil
import socket
import zlib
from collections.abc import Callable
from pathlib import Path

from launcher.task.workers.board import Board
from launcher.task.workers.group import Group
from launcher.text import encodable

_FAILED = "failed"


class SharedFiles:
    """Whoever comes first writes, and waits for nobody: a script may also save on one worker only."""

    def __init__(self, group: Group, board: Board) -> None:
        self._group, self._board = group, board
        self._meeting = 0
        self._writes: collections.Counter[str] = collections.Counter()

    def write_once(self, path: str, write: Callable[[], object]) -> None:
        """When it returns, this worker can read the file."""
        place = path if "://" in path else os.path.realpath(path)
        if self._meeting != self._group.meetings:  # Then the workers' counts start level again.
            self._meeting, self._writes = self._group.meetings, collections.Counter()
        self._writes[place] += 1
        host, own = socket.gethostname(), str(self._group.rank)
        for among in ("all", host):
            key = encodable(f"file {self._meeting} {self._writes[place]} {among} {place}")
            if self._board.offer(key, own) == own:
                outcome = _FAILED
                try:
                    write()
                    outcome = f"{host} {_mark(place)}"
                finally:
                    self._board.offer(f"written {key}", outcome)
                return
            writer, _, mark = (self._board.wait(f"written {key}") or "").partition(" ")
            if writer != _FAILED and (writer == host or mark == _mark(place)):
                return
        write()  # To fail as the others did.


def write_whole(path: str, write: Callable[[str], object]) -> None:
    """`write` gets the same name in a folder beside it. What it makes there is then moved into place."""
    final = Path(os.path.realpath(path))
    # The same name each time, so that the next write clears what a killed one left.
    scratch = final.parent / f".writing-{zlib.crc32(os.fsencode(socket.gethostname() + final.name)):08x}"
    shutil.rmtree(scratch, ignore_errors=True)
    if "://" in path or not os.access(final.parent, os.W_OK):
        write(path)  # A remote store, or no folder to write in: Keras knows what to do or say.
        return
    scratch.mkdir()
    try:
        write(str(scratch / Path(path).name))
        # An index of shards, which has the name that was asked for, goes last.
        for made in sorted(scratch.iterdir(), key=lambda made: made.name == Path(path).name):
            _move(made, final if made.name == Path(path).name else final.parent / made.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move(made: Path, final: Path) -> None:
    if made.is_dir() and final.is_dir():
        for each in made.iterdir():
            _move(each, final / each.name)
        return
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(final, made)
    made.replace(final)


def _mark(place: str) -> str:
    """Equal on two hosts if they see the same file. A TensorFlow checkpoint's path is only a prefix."""
    for path in (place, *glob.glob(f"{glob.escape(place)}.index")):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            return f"{status.st_size} {status.st_mtime_ns}"
    return "remote" if "://" in place else f"nothing on {socket.gethostname()}"
