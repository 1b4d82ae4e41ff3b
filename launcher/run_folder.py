"""The run folder. No other code knows its paths."""

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from launcher import protocol
from launcher.errors import InputError
from launcher.events import FORMAT, AnyEvent, Event, RunBegan
from launcher.text import short_name, size

RUNS = Path("runs")
LOG_LIMIT = 100_000_000
_SPEC_HEADING = b"# The spec of this run, as tf-launch filled it in. Edits here change nothing.\n"
_ELSEWHERE = RUNS / ".elsewhere"  # the folders that --out has named, each ended by NUL
_TAIL_BYTES = 1 << 20
# How each of our files begins. Under another file's name, ours gets the prefix.
_PREFIX = "launch-"
_SIGNS = {
    "spec.yaml": re.escape(_SPEC_HEADING),
    "report.json": rb'\{\s*"format": \d+,\s*"status"',
    "report.html": rb"(?s)\s*<!doctype html>.*default-src 'none'; style-src 'unsafe-inline'; script-src",
    "trace.json": rb'\{"traceEvents":\[(\{"ph":"X","name":|\{"ph":"M","name":"process_name"|\],"displ)',
}
_FOLDERS = {"logs": "*.log*", "hosts": "*"}  # and what in each might be overwritten
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.event_log = path / "events.jsonl"
        self.lock_file = path / ".launch-lock"
        self.stop_request = path / ".launch-stop"
        self.summaries = path / "launch"  # for TensorBoard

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
            target = folder.path.resolve()
            return cls(target.relative_to(cwd) if target.is_relative_to(cwd := Path.cwd()) else target)
        return folder

    @classmethod
    def all(cls) -> list["RunFolder"]:
        """Those that were started from the working directory, and are still there."""
        paths: list[Path] = []
        with contextlib.suppress(OSError):
            paths += sorted(each for each in RUNS.iterdir() if each.name != "latest")
            paths += [Path(os.fsdecode(each)) for each in _ELSEWHERE.read_bytes().split(b"\0") if each]
        folders = {os.path.realpath(path): cls(path) for path in reversed(paths)}
        return [folder for folder in folders.values() if os.path.isfile(folder.event_log)]

    def mark_latest(self) -> None:
        with contextlib.suppress(OSError):  # Some file systems have no links, and some folders are not ours.
            RUNS.mkdir(exist_ok=True)
            is_inside = self.path.resolve().parent == RUNS.resolve()
            if not is_inside:
                with open(_ELSEWHERE, "ab") as file:
                    file.write(os.fsencode(self.path) + b"\0")
            if (latest := RUNS / "latest").is_symlink() or not latest.exists():
                link = RUNS / f".latest.{os.getpid()}"
                link.symlink_to(os.path.relpath(self.path.resolve(), RUNS.resolve()))
                link.replace(latest)

    def file(self, name: str) -> Path:
        """Where one of ours goes: never over a file that is somebody else's."""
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
        """The names that were taken."""
        return [name for name in (*_SIGNS, *_FOLDERS) if self.file(name).name != name]

    def log(self, task: str) -> Path:
        return self.file("logs") / f"{short_name(task).replace(':', '-')}.log"

    def log_parts(self, task: str) -> list[Path]:
        """Those that exist, the latest first."""
        return [path for path in (self.log(task), _older(self.log(task))) if path.is_file()]

    def files_from(self, host: str) -> Path:
        return self.file("hosts") / host

    def write(self, name: str, data: bytes | Iterable[bytes]) -> None:
        """Whole or not at all."""
        partial = self.path / f".{name}.{threading.get_native_id()}"
        try:
            with open(partial, "wb", opener=private) as file:
                file.writelines([data] if isinstance(data, bytes) else data)
            partial.replace(self.file(name))
        finally:
            partial.unlink(missing_ok=True)

    def write_spec(self, text: bytes) -> None:
        with contextlib.suppress(OSError):  # The event log reports a full disk.
            self.write("spec.yaml", _SPEC_HEADING + text)

    def events(self, *kinds: type[Event], start: int = 0) -> Iterator[Event | None]:
        """Of these kinds, or of all. None stands for a line that was cut off or damaged."""
        starts = tuple(f'{{"kind":"{kind.__name__.lower()}"'.encode() for kind in kinds) or b""
        with self.event_log.open("rb") as file:
            file.seek(start)
            for line in file:
                if line.strip() and line.startswith(starts):
                    yield self._decode(line)

    def first_event(self) -> RunBegan | None:
        event = next(self.events(), None)
        return event if isinstance(event, RunBegan) else None

    def last_event(self) -> Event | None:
        with self.event_log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return next(filter(None, map(self._decode, reversed(file.read().splitlines()))), None)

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

    def __init__(self, path: Path, warn: Callable[[str], None], limit: float = float("inf")) -> None:
        self._path, self._warn, self._limit = path, warn, limit
        self._size = path.stat().st_size if path.exists() else 0
        self._failed = self._rotated = self._cut = False
        self.write(b"")

    def write(self, data: bytes) -> None:
        try:
            if self._size + len(data) > self._limit / 2:
                self._rotate()
            # Opened each time: thousands of tasks would need more descriptors than a process may hold.
            fd = private(str(self._path), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            try:
                protocol.write_all(fd, b"\n" + data if self._cut else data)
            finally:
                os.close(fd)
            self._size += len(data)
            self._cut = False
        except OSError as error:
            self._cut = True
            if not self._failed:
                self._failed = True
                self._warn(
                    f"cannot write {self._path}: {error.strerror}. The run goes on; this file has gaps."
                )

    def _rotate(self) -> None:
        older = _older(self._path)
        if older.exists() and not self._rotated:
            self._rotated = True
            self._warn(f"{self._path} keeps the last {size(self._limit)} at most; earlier output is dropped")
        self._size = 0
        self._path.replace(older)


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
