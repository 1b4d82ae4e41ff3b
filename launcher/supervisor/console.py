"""The launcher's own stdout and stderr. Threads do the writing, so a stuck reader never stops the loop."""

import contextlib
import os
import queue
import stat
import threading
import time
from collections.abc import Callable

from launcher.records.pipes import write_all
from launcher.records.protocol import Stream
from launcher.text import printable, shorten

STDOUT, STDERR = 1, 2
Done = Callable[[OSError | None], None]
_ERASE_LINE = b"\r\x1b[K"


class Console:
    def __init__(self, quiet: bool, verbose: bool, shows_tasks: bool = True) -> None:
        self.quiet, self.verbose, self.shows_tasks = quiet, verbose, shows_tasks
        errors = _Writer()
        # One thread where both streams go to one place, to keep their order.
        self._writers = {
            STDOUT: errors if os.path.sameopenfile(STDOUT, STDERR) else _Writer(),
            STDERR: errors,
        }
        # Whatever reads a pipe may be writing to the same terminal.
        piped = stat.S_ISFIFO(os.fstat(STDOUT).st_mode)
        self.is_live = os.isatty(STDERR) and not (quiet or piped or os.environ.get("TERM") == "dumb")

    def terminals(self) -> dict[Stream, tuple[int, int]]:
        streams: dict[Stream, int] = {"stdout": STDOUT, "stderr": STDERR}
        sizes = {name: os.get_terminal_size(fd) for name, fd in streams.items() if os.isatty(fd)}
        return {name: (size.columns or 80, size.lines or 24) for name, size in sizes.items()}

    def relay(self, fd: int, data: bytes, done: Done, own_line: bool = False) -> None:
        writer = self._writers[fd]
        writer.jobs.put(lambda: done(writer.write(fd, data, own_line)))

    def show(self, text: str) -> None:
        """Writes text that is already safe for a terminal."""
        self.relay(STDERR, text.encode(errors="backslashreplace"), lambda _: None, own_line=True)

    def warn(self, text: str) -> None:
        self.show(f"launch: {printable(text)}\n")

    def say(self, text: str) -> None:
        if not self.quiet:
            self.warn(text)

    def status(self, text: str) -> None:
        """Updates the live line, which gives way to any other output, and to a prompt or a progress bar."""
        writer = self._writers[STDERR]
        if self.is_live and (writer.jobs.empty() or not text):
            with contextlib.suppress(OSError):
                width = (os.get_terminal_size(STDERR).columns or 80) - 1
                writer.jobs.put(lambda: writer.draw(shorten(printable(text).replace("\n", " "), width)))

    def close(self, keep_waiting: Callable[[], bool]) -> None:
        self.status("")
        for writer in set(self._writers.values()):
            writer.jobs.put(None)
            writer.thread.join(1)
            while writer.thread.is_alive() and keep_waiting():
                writer.thread.join(0.1)


class _Writer:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._at_line_start = True
        self._live_line = ""
        self._wrote = 0.0
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def write(self, fd: int, data: bytes, own_line: bool) -> OSError | None:
        if not data:
            return None
        if own_line and not self._at_line_start:
            data = b"\n" + data
        if self._live_line:
            data, self._live_line = _ERASE_LINE + data, ""
        self._at_line_start, self._wrote = data.endswith(b"\n"), time.monotonic()
        return _write(fd, data)

    def draw(self, text: str) -> None:
        is_free = self._at_line_start and time.monotonic() - self._wrote > 0.1
        if text != self._live_line and (is_free or not text):
            self._live_line = text
            _write(STDERR, _ERASE_LINE + text.encode(errors="backslashreplace"))

    def _work(self) -> None:
        while job := self.jobs.get():
            job()


def _write(fd: int, data: bytes) -> OSError | None:
    try:
        write_all(fd, data)
    except OSError as error:
        return error
    return None
