"""Writing a file once for each disk, and atomically, when every worker sets out to write it."""

import collections
import contextlib
import errno
import glob
import os
import shutil
import socket
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

from launcher.task.workers.barrier import Barrier
from launcher.text import encodable

_FAILED = "failed"


class _Thread(threading.local):
    is_writing = False


class SharedFiles:
    """Elects a writer: the first worker to arrive. It waits for nobody, as the others may not save."""

    def __init__(self, barrier: Barrier | None) -> None:
        """With no `barrier`, this is the only process that runs the script."""
        self._barrier, self._rank = barrier, barrier.role.rank if barrier else 0
        self.on_write: Callable[[str], None] = lambda _: None  # called only if there is no barrier
        self._passed = 0
        self._writes: collections.Counter[str] = collections.Counter()
        self._thread = _Thread()

    @property
    def is_writing(self) -> bool:
        """Whether this thread is inside a write. The files that are part of it need no coordination."""
        return self._thread.is_writing

    def write_once(self, path: str, write: Callable[[], object], version: str = "") -> None:
        """Returns once this worker can read the file. Writes of different versions never count as one."""
        if not self._barrier:
            with self._writing():
                write()
            return self.on_write(path)
        place, store = path if "://" in path else os.path.realpath(path), self._barrier.store
        if self._passed != self._barrier.count:  # Then the workers' counts start equal again.
            self._passed, self._writes = self._barrier.count, collections.Counter()
        name = f"{place} {version}"
        self._writes[name] += 1
        host, own = socket.gethostname(), str(self._rank)
        for among in ("all", host):
            key = encodable(f"file {self._passed} {self._writes[name]} {among} {name}")
            if store.offer(key, own) == own:
                outcome = _FAILED
                try:
                    with self._writing():
                        write()
                    outcome = f"{host} {_stamp(place)}"
                finally:
                    store.offer(f"written {key}", outcome)
                return
            writer, _, stamp = (store.wait(f"written {key}") or "").partition(" ")
            if writer != _FAILED and (writer == host or stamp == _stamp(place)):
                return
        with self._writing():
            write()  # To fail as the others did.

    def write_together(self, path: str, write: Callable[[str], object]) -> None:
        """Has every worker write a copy, for a write that needs them all. One copy is kept."""
        folder, name = os.path.split(path if "://" in path else os.path.realpath(path))
        scratch = os.path.join(folder, f"{_scratch_name(name)}-{self._rank}")
        _remove(scratch)
        tf.io.gfile.makedirs(scratch)

        def move() -> None:
            if "://" not in path:
                _move_all(Path(scratch), name, Path(folder, name))
                return
            for made in sorted(tf.io.gfile.listdir(scratch), key=lambda made: _is_index(made, name)):
                tf.io.gfile.rename(f"{scratch}/{made}", f"{folder}/{made}", overwrite=True)

        with _removed_after(scratch):
            with self._writing():
                write(os.path.join(scratch, name))
            self.write_once(path, move)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._thread.is_writing = True
        try:
            yield
        finally:
            self._thread.is_writing = False


class _NotMovedError(OSError):
    """The new file is whole, but still in the scratch folder."""


def write_atomically(path: str, write: Callable[[str], object]) -> None:
    """Calls `write` with a path in a scratch folder beside `path`, and then moves the result into place."""
    final, name = Path(os.path.realpath(path)), Path(path).name
    scratch = final.parent / _scratch_name(final.name)
    if "://" in path or not _make_empty(scratch):
        write(path)  # A remote store, or no folder to write in: Keras knows what to do or say.
        return
    with _removed_after(str(scratch)):
        write(str(scratch / name))
        _move_all(scratch, name, final)


def _scratch_name(name: str) -> str:
    """A file's scratch folder. The name is fixed, so the next write clears what a killed one left."""
    return f".writing-{zlib.crc32(os.fsencode(socket.gethostname() + name)):08x}"


def _make_empty(folder: Path) -> bool:
    _remove(str(folder))
    try:
        folder.mkdir()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # Writing in place would ruin the earlier file.
            raise
        return False
    return True


def _remove(folder: str) -> None:
    if "://" in folder:
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.rmtree(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _removed_after(scratch: str) -> Iterator[None]:
    try:
        yield
    except _NotMovedError:
        raise
    except BaseException:
        _remove(scratch)
        raise
    _remove(scratch)


def _is_index(made: str, name: str) -> bool:
    """Whether the file is an index of shards, which is moved last. Keras gives it the name asked for."""
    return made in (name, f"{name}.index")


def _move_all(scratch: Path, name: str, final: Path) -> None:
    for made in sorted(scratch.iterdir(), key=lambda made: _is_index(made.name, name)):
        try:
            move(made, final if made.name == name else final.parent / made.name)
        except OSError as error:
            raise _NotMovedError(f"cannot write {final}: {error}. What was saved is in {scratch}") from error


def move(made: Path, final: Path) -> None:
    """Renames a file or folder, or copies it on a file system that cannot rename."""
    if made.is_dir():
        with contextlib.suppress(OSError):
            made.rename(final)
            return
        final.mkdir(exist_ok=True)
        for each in made.iterdir():
            move(each, final / each.name)
        return
    with contextlib.suppress(OSError):  # There is no earlier file, or no modes, as on CIFS.
        shutil.copymode(final, made)
    try:
        made.replace(final)
    except OSError as error:  # As for a file that is mounted by itself, or a bucket that cannot rename.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        shutil.copyfile(made, final)
        with contextlib.suppress(OSError):
            made.unlink()


def _stamp(place: str) -> str:
    """A value that is equal on two hosts if they see the same file. A checkpoint's path is a prefix."""
    for path in (place, *glob.glob(f"{glob.escape(place)}.index")):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            return f"{status.st_size} {status.st_mtime_ns}"
    return "remote" if "://" in place else f"nothing on {socket.gethostname()}"
