"""`launch logs`: a run's log files as the terminal would have shown them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from launcher import run_lock
from launcher.errors import InputError
from launcher.records.events import AttemptBegan, Planned
from launcher.run_folder import RunFolder
from launcher.supervisor.noise import NoiseFilter
from launcher.supervisor.output import Prefixer
from launcher.task_logs import LAUNCHER, MARK, Stretch, stretches
from launcher.text import short_name, suggestion

Write = Callable[[bytes], object]
_POLL_S = 0.1
_CHUNK = 1 << 16


class _Log:
    """A reader of one log, which follows it through rotations."""

    def __init__(self, folder: RunFolder, name: str, from_end: bool) -> None:
        self._folder, self._name = folder, name
        self._places: dict[int, int] = {}  # by inode
        for path in folder.log_parts(name) if from_end else ():
            self._places[path.stat().st_ino] = path.stat().st_size

    def read(self, until: Stretch | None = None) -> Iterator[bytes]:
        places, self._places = self._places, {}
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = []
            for path in self._folder.log_parts(self._name):
                with contextlib.suppress(FileNotFoundError):
                    files.append(stack.enter_context(path.open("rb")))
            for part, file in reversed(list(enumerate(files))):
                end = (status := os.fstat(file.fileno())).st_size
                if until and part <= until.part:
                    end = min(end, until.end) if part == until.part else 0
                place = (self._places | places).get(status.st_ino, 0)
                file.seek(place if place <= status.st_size else 0)
                while (left := end - file.tell()) > 0 and (lines := file.read(min(left, _CHUNK))):
                    yield lines + file.readline(min(left - len(lines), _CHUNK))
                self._places[status.st_ino] = places[status.st_ino] = file.tell()


class Follower:
    def __init__(
        self, folder: RunFolder, write: Write, task: str | None = None, from_end: bool = False
    ) -> None:
        """One task's log is shown whole. Several are merged by time, without the runtime's own lines."""
        self._folder, self._write, self._wanted = folder, write, task
        self._shown: dict[str, tuple[_Log, NoiseFilter | None, Prefixer | None]] = {}
        self._tasks: list[Planned] = []
        self._marks: set[bytes] = set()
        self._open_line = ""  # the log whose last line is shown unfinished
        self._add_tasks(from_end)
        if not (from_end or task):
            names = {folder.log(name).name: name for name in self._shown}
            for stretch in stretches(folder):
                if stretch.log in names:
                    self._show(names[stretch.log], stretch)

    def show_more(self) -> None:
        if not self._tasks:
            self._add_tasks(from_end=False)
        for name in self._shown:
            self._show(name)

    def follow(self, goes_on: Callable[[], bool]) -> None:
        while goes_on():
            self.show_more()
            time.sleep(_POLL_S)
        self.show_more()
        for name, (_, _, lines) in self._shown.items():
            self._put(name, lines.finish() if lines else b"")

    def _show(self, name: str, until: Stretch | None = None) -> None:
        log, noise, lines = self._shown[name]
        for chunk in log.read(until):
            for at, data in enumerate(MARK.split(chunk) if noise else [chunk]):
                if at % 2 == 0:
                    data = noise.feed(data) if noise else data
                    self._put(name, lines.feed(data) if lines else data)
                elif data not in self._marks:  # An attempt's mark is in every log.
                    self._marks.add(data)
                    self._put(LAUNCHER, data)

    def _put(self, name: str, data: bytes) -> None:
        if data:
            self._write(data if self._open_line in ("", name) else b"\n" + data)
            self._open_line = "" if data.endswith(b"\n") else name

    def _add_tasks(self, from_end: bool) -> None:
        attempt = next(self._folder.events(AttemptBegan), None)
        self._tasks = attempt.tasks if isinstance(attempt, AttemptBegan) else []
        own = self._shown.pop(LAUNCHER, None) or (_Log(self._folder, LAUNCHER, from_end), None, None)
        for task in sorted(self._tasks, key=lambda task: task.lead):  # The lead's last words come last.
            log = _Log(self._folder, task.name, from_end)
            if not self._wanted:
                prefix = f"[{short_name(task.name)}] "
                self._shown[task.name] = log, NoiseFilter(), None if task.lead else Prefixer(prefix)
            elif _plain(self._wanted) == _plain(task.name):
                self._shown[task.name] = (
                    log,
                    None,
                    None if task.lead or not os.isatty(1) else Prefixer(""),
                )
        if self._wanted in (None, LAUNCHER):
            self._shown[LAUNCHER] = own
        if self._tasks and not self._shown:
            names = [short_name(task.name) for task in self._tasks]
            raise InputError(
                f"{self._folder.path} has no task '{self._wanted}'; {suggestion(self._wanted or '', names)}"
            )


def show(folder: RunFolder, task: str | None, follow: bool, write: Write) -> None:
    folder.follow()
    Follower(folder, write, task).follow(lambda: follow and run_lock.is_live(folder))


def _plain(task: str) -> str:
    return short_name(task).removesuffix(".log").replace(":", "-")
