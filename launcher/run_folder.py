"""The run folder. No other code knows its paths."""

import contextlib
import fcntl
import itertools
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from launcher import codec
from launcher.errors import InputError
from launcher.records import pipes, protocol
from launcher.records.events import FORMAT, KINDS, Event, Failure, RunBegan, RunEnded
from launcher.text import short_name, size

RUNS = Path("runs")
LOG_LIMIT = 100_000_000
_SPEC_HEADING = b"# The spec of this run, as tf-launch filled it in. Edits here change nothing.\n"
_ELSEWHERE = RUNS / ".elsewhere"  # the folders that --out has named, each ended by NUL
_TAIL_BYTES = 1 << 20
# If somebody else's file has one of our names, ours gets this prefix. `_SIGNS` is how our files begin.
_PREFIX = "launch-"
_SIGNS = {
    "spec.yaml": re.escape(_SPEC_HEADING),
    "report.json": rb'\{\s*"format": \d+,\s*"status"',
    "report.html": rb"(?s)\s*<!doctype html>.*default-src 'none'; style-src 'unsafe-inline'; script-src",
    "trace.json": rb'\{"traceEvents":\[(\{"ph":"X","name":|\{"ph":"M","name":"process_name"|\],"displ)',
}
_FOLDERS = {"logs": "*.log*", "hosts": "*"}  # with the files in each that we might overwrite
# The name of an empty file, for which even a full disk has room. It stands in for a RunEnded.
_ENDED = re.compile(r"\.launch-ended-(succeeded|failed|interrupted)-(\d+)")
_decoder = codec.Decoder[Event](*KINDS)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None
        self._is_listed = False

    def follow(self) -> None:
        """From now on `path` is where this folder is, even if it is renamed and another takes its name."""
        if self._fd is None:
            with contextlib.suppress(OSError):
                self._fd = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
                weakref.finalize(self, os.close, self._fd)

    @property
    def path(self) -> Path:
        if self._fd is not None and not _is_at(self._fd, self._path) and (found := _path_of(self._fd)):
            earlier, self._path = self._path, found
            if self._is_listed:
                self._register(as_latest=os.path.realpath(RUNS / "latest") == os.path.realpath(earlier))
        return self._path

    @property
    def event_log(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def lock_file(self) -> Path:
        return self.path / ".launch-lock"

    @property
    def stop_request(self) -> Path:
        return self.path / ".launch-stop"

    @property
    def snapshots(self) -> Path:
        return self.path / ".launch-snapshots"

    @property
    def stages(self) -> Path:
        """Where on its hosts the run has files that have not come back."""
        return self.path / ".launch-stages"

    @property
    def summaries(self) -> Path:
        """The folder of TensorBoard's event files."""
        return self.path / "launch"

    @classmethod
    def create(cls, out: Path | None, job: str) -> "RunFolder":
        try:
            folder = cls(out or _new_path(job))
            folder.path.mkdir(0o700, parents=True, exist_ok=True)
            if not any(folder.path.iterdir()):  # A folder that holds other things keeps its mode.
                with contextlib.suppress(PermissionError):
                    folder.path.chmod(0o700)
            folder._claim()
        except OSError as error:
            raise InputError(
                f"cannot make the run folder {out or RUNS}: {error.strerror}. Choose another with --out DIR."
            ) from None
        return folder

    @classmethod
    def find(cls, path: Path | None) -> "RunFolder":
        path = path or RUNS / "latest"
        folder = cls(path if os.path.exists(path) or not os.path.exists(RUNS / path) else RUNS / path)
        if os.path.isfile(folder.path):
            folder = cls(folder.path.parent)
        if not os.path.isfile(folder.event_log):
            raise InputError(f"{folder.path} is not a run folder: it has no events.jsonl. Name one that has.")
        if folder.path.is_symlink():  # `latest` may move on while we use it.
            return cls(_shortened(folder.path.resolve()))
        return folder

    @classmethod
    def all(cls) -> list["RunFolder"]:
        """The runs that were started from the working directory, and whose folders still exist."""
        paths: list[Path] = []
        with contextlib.suppress(OSError):
            paths += sorted(each for each in RUNS.iterdir() if each.name != "latest")
            paths += [Path(os.fsdecode(each)) for each in _ELSEWHERE.read_bytes().split(b"\0") if each]
        folders = {os.path.realpath(path): cls(path) for path in reversed(paths)}
        return [folder for folder in folders.values() if os.path.isfile(folder.event_log)]

    def mark_latest(self) -> None:
        self._is_listed = True
        self._register(as_latest=True)

    def file(self, name: str) -> Path:
        """The path for one of our files. It has a prefix if somebody else's file has that name."""
        usual, other = self.path / name, self.path / (_PREFIX + name)
        if os.path.lexists(other):
            return other
        if name in _FOLDERS or not os.path.lexists(usual):
            return usual
        with contextlib.suppress(OSError), usual.open("rb") as file:
            if re.match(_SIGNS[name], file.read(1000)):
                return usual
        return other

    @property
    def renamed(self) -> list[str]:
        """The names of our files that somebody else's files had taken."""
        return [name for name in (*_SIGNS, *_FOLDERS) if self.file(name).name != name]

    def log(self, task: str) -> Path:
        return self.file("logs") / f"{short_name(task).replace(':', '-')}.log"

    def log_parts(self, task: str) -> list[Path]:
        """The files of a task's log, the latest first."""
        return parts_of(self.log(task))

    @property
    def log_order(self) -> Path:
        return self.file("logs") / ".order"

    def files_from(self, host: str) -> Path:
        return self.file("hosts") / host

    def write(self, name: str, data: bytes | Iterable[bytes]) -> None:
        """Writes one of our files atomically."""
        partial = f".{name}.{threading.get_native_id()}"
        try:
            with open(self.path / partial, "wb", opener=private) as file:
                file.writelines([data] if isinstance(data, bytes) else data)
            (self.path / partial).replace(self.file(name))
        finally:
            (self.path / partial).unlink(missing_ok=True)

    def write_stages(self, data: bytes | None) -> None:
        """Writes the record of stages atomically. None removes it."""
        if data is None:
            return self.stages.unlink(missing_ok=True)
        with open(partial := self.stages.with_suffix(".new"), "wb", opener=private) as file:
            file.write(data)
        partial.replace(self.stages)

    def write_spec(self, text: bytes) -> None:
        with contextlib.suppress(OSError):  # The event log reports a full disk.
            self.write("spec.yaml", _SPEC_HEADING + text)

    def events(self, *kinds: type[Event], start: int = 0) -> Iterator[Event | None]:
        """Yields the events of these kinds, or all, and None for a line that is cut off or damaged."""
        starts = tuple(f'{{"kind":"{kind.__name__.lower()}"'.encode() for kind in kinds) or b""
        with self.event_log.open("rb") as file:
            file.seek(start)
            for line in file:
                if line.strip() and line.startswith(starts):
                    yield self._decode(line)
        if (not kinds or RunEnded in kinds) and (end := self.marked_end()):
            yield end

    def first_event(self) -> RunBegan | None:
        event = next(self.events(), None)
        return event if isinstance(event, RunBegan) else None

    def last_event(self) -> Event | None:
        if end := self.marked_end():
            return end
        with self.event_log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return next(filter(None, map(self._decode, reversed(file.read().splitlines()))), None)

    def mark_end(self, end: RunEnded | None) -> None:
        """Keeps the result where the event log could not. None removes the mark."""
        with contextlib.suppress(OSError):
            for name in filter(_ENDED.fullmatch, os.listdir(self.path)):
                (self.path / name).unlink()
            if end:
                (self.path / f".launch-ended-{end.status}-{end.exit_code}").touch(0o600)

    def marked_end(self) -> RunEnded | None:
        with contextlib.suppress(OSError):
            for mark in filter(None, map(_ENDED.fullmatch, os.listdir(self.path))):
                status: Any = mark[1]
                failure = Failure(None, "the cause could not be recorded") if status == "failed" else None
                return RunEnded(status, int(mark[2]), failure, time=(self.path / mark[0]).stat().st_mtime)
        return None

    def _register(self, as_latest: bool) -> None:
        path = self._path
        with contextlib.suppress(OSError):  # Some file systems have no links, and some folders are not ours.
            RUNS.mkdir(exist_ok=True)
            if path.resolve().parent != RUNS.resolve():
                with contextlib.suppress(OSError), open(_ELSEWHERE, "ab") as file:
                    file.write(os.fsencode(path) + b"\0")
            if as_latest and ((latest := RUNS / "latest").is_symlink() or not latest.exists()):
                link = RUNS / f".latest.{threading.get_native_id()}"
                link.symlink_to(os.path.relpath(path.resolve(), RUNS.resolve()))
                link.replace(latest)

    def _decode(self, line: bytes) -> Event | None:
        try:
            event = _decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        if isinstance(event, RunBegan) and event.format > FORMAT:
            raise InputError(f"{self.path} was written by tf-launch {event.version}; upgrade to read it")
        return event

    def _claim(self) -> None:
        if self.event_log.exists() and (self.lock_file.exists() or self.first_event()):
            raise InputError(
                f"{self.path} already holds a run. To go on with it: launch --resume {self.path}. "
                "For a new run, give --out another folder."
            )
        for name in (self.event_log.name, *(_PREFIX + each for each in (*_SIGNS, *_FOLDERS))):
            if os.path.lexists(self.path / name):
                raise InputError(
                    f"{self.path} has a {name}, which a run would need; give --out another folder"
                )
        self.event_log.touch(0o600, exist_ok=False)
        for name in _SIGNS:
            if os.path.lexists(self.path / name):
                (self.path / (_PREFIX + name)).touch(0o600)
        for name, pattern in _FOLDERS.items():
            if (self.path / name).is_file() or any((self.path / name).glob(pattern)):
                (self.path / (_PREFIX + name)).mkdir(0o700)
        self.file("logs").mkdir(0o700, exist_ok=True)


class Appender:
    """A file that grows. If the disk fills, the run goes on, and the user hears of it once."""

    def __init__(
        self, locate: Callable[[], Path], warn: Callable[[str], None], limit: float = float("inf")
    ) -> None:
        """`locate` is asked for each write, since the run folder may be renamed."""
        self._locate, self._warn, self._limit = locate, warn, limit
        self.size = path.stat().st_size if (path := locate()).exists() else 0
        self.rotations = 0
        self._failed = self._rotated = self._cut = False
        self.write(b"")

    def write(self, data: bytes) -> bool:
        """Appends the data, and returns whether all of it was written."""
        path = self._locate()
        try:
            if self.size + len(data) > self._limit / 2:
                self._rotate(path)
            # Opened each time: thousands of tasks would need more descriptors than a process may hold.
            fd = private(str(path), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            try:
                pipes.write_all(fd, b"\n" + data if self._cut else data)
            finally:
                os.close(fd)
            self.size += len(data)
            self._cut = False
        except OSError as error:
            if isinstance(error, FileNotFoundError) and self._locate() != path:
                return self.write(data)
            self._cut = True
            if not self._failed:
                self._failed = True
                self._warn(f"cannot write {path}: {error.strerror}. The run goes on; this file has gaps.")
        return not self._cut

    def _rotate(self, path: Path) -> None:
        if _older(path).exists() and not self._rotated:
            self._rotated = True
            self._warn(f"{path} keeps the last {size(self._limit)} at most; earlier output is dropped")
        self.size = 0
        path.replace(_older(path))
        self.rotations += 1


class EventLog(Appender):
    """The writer of `events.jsonl`. It keeps how the run ended even if the disk is full."""

    def __init__(self, folder: RunFolder, warn: Callable[[str], None]) -> None:
        super().__init__(lambda: folder.event_log, warn)
        self._folder = folder

    def record(self, event: Event) -> None:
        if isinstance(event, RunBegan) and (earlier := self._folder.marked_end()):
            self.write(protocol.encode(earlier))
            self._folder.mark_end(None)
        if not self.write(protocol.encode(event)) and isinstance(event, RunEnded):
            self._folder.mark_end(event)


def _is_at(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError:
        return False


def _path_of(fd: int) -> Path | None:
    """The present path of an open folder, or None if it was deleted."""
    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            names = [os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))]
        else:  # If another host of an NFS mount renamed it, only the descriptor leads there.
            names = [os.readlink(link := f"/proc/{os.getpid()}/fd/{fd}"), link]
        if os.fstat(fd).st_nlink and not names[0].endswith(" (deleted)"):
            return next((_shortened(path) for path in map(Path, names) if _is_at(fd, path)), None)
    return None


def _shortened(path: Path) -> Path:
    return path.relative_to(cwd) if path.is_relative_to(cwd := Path.cwd()) else path


def parts_of(log: Path) -> list[Path]:
    """The existing files of a rotated log, the latest first."""
    return [path for path in (log, _older(log)) if path.is_file()]


def _older(log: Path) -> Path:
    return log.with_name(log.name + ".1")


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _new_path(job: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{job[:50]}"
    for number in itertools.count(1):
        path = RUNS / (name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(0o700)
            break
    return path
