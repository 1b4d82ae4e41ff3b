"""The run folder. No other code knows its paths."""

import contextlib
import itertools
import os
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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.event_log = path / "events.jsonl"

    @classmethod
    def create(cls, out: Path | None, job: str) -> "RunFolder":
        try:
            folder = cls(out or _new_path(job))
            folder.path.mkdir(0o700, parents=True, exist_ok=True)
            if not any(folder.path.iterdir()):  # A folder that holds other things keeps its mode.
                with contextlib.suppress(PermissionError):
                    folder.path.chmod(0o700)
            if folder.event_log.exists():
                raise InputError(f"{folder.path} already holds a run; remove it, or give --out a new folder")
            folder.event_log.touch(0o600, exist_ok=False)
            (folder.path / "logs").mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot make the run folder {out or RUNS}: {error.strerror}. Choose another with --out DIR."
            ) from None
        if out is None:
            folder._mark_latest()
        return folder

    @classmethod
    def find(cls, path: Path | None) -> "RunFolder":
        folder = cls(path or RUNS / "latest")
        if folder.path.is_file():
            folder = cls(folder.path.parent)
        if not os.path.isfile(folder.event_log):
            raise InputError(f"{folder.path} is not a run folder: it has no events.jsonl. Name one that has.")
        return folder

    def log(self, task: str) -> Path:
        return self.path / "logs" / f"{short_name(task).replace(':', '-')}.log"

    def log_parts(self, task: str) -> list[Path]:
        """Those that exist, the latest first."""
        return [path for path in (self.log(task), _older(self.log(task))) if path.is_file()]

    def files_from(self, host: str) -> Path:
        return self.path / "hosts" / host

    def write(self, name: str, data: bytes | Iterable[bytes]) -> None:
        """Whole or not at all."""
        partial = self.path / f".{name}.{os.getpid()}"
        try:
            with open(partial, "wb", opener=_private) as file:
                file.writelines([data] if isinstance(data, bytes) else data)
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def events(self) -> Iterator[Event | None]:
        """None stands for a line that was cut off or damaged."""
        decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)
        with self.event_log.open("rb") as file:
            for line in filter(bytes.strip, file):
                try:
                    event = decoder.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    yield None
                    continue
                if isinstance(event, RunBegan) and event.format > FORMAT:
                    raise InputError(
                        f"{self.path} was written by tf-launch {event.version}; upgrade to read it"
                    )
                yield event

    def _mark_latest(self) -> None:
        with contextlib.suppress(OSError):  # Some file systems have no links.
            link = RUNS / f".latest.{self.path.name}"
            link.symlink_to(self.path.name)
            link.replace(RUNS / "latest")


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
            fd = _private(str(self._path), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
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


def _private(path: str, flags: int) -> int:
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
