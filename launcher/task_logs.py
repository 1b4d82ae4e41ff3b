"""The tasks' log files: writing them, marking where attempts begin, and keeping the order of their output.

A log holds a task's own bytes, with no times. So a hidden file beside the logs has a line for each change of
writer, with the log that was being written and its size by then.
"""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.run_folder import LOG_LIMIT, Appender, RunFolder, parts_of

LAUNCHER = "launcher"  # the log of a detached launcher's own words
MARK = re.compile(rb"^(=== launch: .* at \d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC ===\n)", re.MULTILINE)
_ORDER_LIMIT = 10_000_000
_ROTATED = b"rotated"
_ENTRY = re.compile(rb"(\S+) (\d+|%s)\n" % _ROTATED)


def attempt_begins(number: int) -> str:
    return f"launch: attempt {number} begins"


class Stretch(NamedTuple):
    """A part of a log, which ends at an offset in one of its files."""

    log: str  # the name of its latest file
    part: int  # 0 for the latest file, and 1 for the one before
    end: int


class TaskLogs:
    def __init__(self, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._logs: dict[str, Appender] = {}
        self._order: Appender | None = None
        self._writer = ""  # the task that wrote last
        self._is_detached, self._launchers_size = folder.log(LAUNCHER).exists(), 0
        for path in sorted(folder.file("logs").glob("*.log")):  # All of these came before a resume.
            self._note(path.name, _size(path))

    def open(self, task: str) -> Appender:
        if task not in self._logs:
            self._logs[task] = Appender(lambda: self._folder.log(task), self._warn, LOG_LIMIT)
        return self._logs[task]

    def write(self, task: str, data: bytes) -> None:
        log = self.open(task)
        launchers_size = _size(self._folder.log(LAUNCHER)) if self._is_detached else 0
        if self._writer and (task != self._writer or launchers_size != self._launchers_size):
            self._note(self._folder.log(self._writer).name, self._logs[self._writer].size)
        if launchers_size != self._launchers_size:  # It is written through stderr, and not through here.
            self._note(self._folder.log(LAUNCHER).name, launchers_size)
        self._writer, self._launchers_size = task, launchers_size
        before, rotations = log.size, log.rotations
        log.write(data)
        if log.rotations != rotations:
            self._note(self._folder.log(task).name, before)
            self._note(self._folder.log(task).name, None)

    def mark(self, tasks: list[str], words: str, when: float) -> None:
        """Appends a timestamped marker line to each of these tasks' logs that exists."""
        line = f"=== {words} at {time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(when))} UTC ===\n".encode()
        tasks = [task for task in tasks if self._folder.log(task).is_file()]
        for task in tasks:  # End all lines first, so that no task's output follows another's mark.
            with contextlib.suppress(OSError), self._folder.log(task).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                if file.read(1) not in (b"", b"\n"):
                    self.write(task, b"\n")
        for task in tasks:
            self.write(task, line)

    def _note(self, log: str, size: int | None) -> None:
        """Records a change of writer. A failed write only makes the order coarser, so it is silent."""
        self._order = self._order or Appender(lambda: self._folder.log_order, lambda _: None, _ORDER_LIMIT)
        self._order.write(b"%s %s\n" % (os.fsencode(log), _ROTATED if size is None else b"%d" % size))


def stretches(folder: RunFolder) -> Iterator[Stretch]:
    """The stretches in the order of writing. Output that none of them covers came after them all."""
    data = b""
    for path in parts_of(folder.log_order):
        with contextlib.suppress(OSError):
            data = path.read_bytes() + data
    rotations = Counter(entry[1] for entry in _ENTRY.finditer(data) if entry[2] == _ROTATED)
    for log, size in (entry.groups() for entry in _ENTRY.finditer(data)):
        if size == _ROTATED:
            rotations[log] -= 1
        elif rotations[log] < 2:
            yield Stretch(os.fsdecode(log), rotations[log], int(size))


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
