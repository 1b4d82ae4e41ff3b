"""Where a task's output goes: all to its log, and what is not noise to the terminal."""

import errno
import functools
from collections.abc import Callable

from launcher.plan import Task
from launcher.records.events import Message
from launcher.records.protocol import CloseStdout, Output, Written
from launcher.supervisor.console import STDERR, STDOUT, Console
from launcher.supervisor.noise import NoiseFilter
from launcher.task_logs import TaskLogs
from launcher.text import printable, short_name, without_colour

_LONGEST_LINE = 1 << 16


class Prefixer:
    """A stream as whole lines that are safe for a terminal, each behind a prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._partial = prefix, b""

    def feed(self, data: bytes) -> bytes:
        lines, newline, rest = (self._partial + data).rpartition(b"\n")
        lines += newline
        if len(rest) > _LONGEST_LINE:
            lines, rest = lines + rest + b"\n", b""
        self._partial = rest
        if not lines:
            return b""
        text = without_colour(lines.decode(errors="replace"))
        if "\r" in text:  # Of a progress bar, the last state is enough.
            text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
        text = printable(text.replace("\b", ""))[:-1]
        return (self._prefix + text.replace("\n", "\n" + self._prefix) + "\n").encode()

    def finish(self) -> bytes:
        return self.feed(b"\n") if self._partial else b""


class TaskOutput:
    def __init__(
        self, task: Task, logs: TaskLogs, console: Console, reply: Callable[[Message], None]
    ) -> None:
        logs.open(task.name)  # A task that says nothing has a log too.
        self.log = functools.partial(logs.write, task.name)
        self._task, self._console, self._reply = task, console, reply
        self._noise = NoiseFilter()
        self._lines = {stream: Prefixer(f"[{short_name(task.name)}] ") for stream in ("stdout", "stderr")}
        self._stdout_failed = False

    def take(self, output: Output, is_muted: bool) -> bytes:
        """Logs and shows the output, and returns it without TensorFlow's noise."""
        written = Written(output.stream, len(output.data), task=output.task)
        self.log(output.data)
        own = self._noise.feed(output.data) if output.stream == "stderr" else output.data
        shown = output.data if self._console.verbose else own
        if not self._console.shows_tasks:
            self._reply(written)
        elif self._task.lead and output.stream == "stdout":
            self._console.relay(STDOUT, shown, lambda error: self._stdout_done(written, error))
        elif is_muted and output.stream == "stderr" and not self._console.verbose:
            self._reply(written)
        elif self._task.lead:
            self._console.relay(STDERR, shown, lambda _: self._reply(written))
        else:
            lines = self._lines[output.stream].feed(shown)
            self._console.relay(STDERR, lines, lambda _: self._reply(written), own_line=True)
        return own

    def finish(self) -> None:
        for lines in self._lines.values():
            if rest := lines.finish():
                self._console.show(rest.decode())

    def _stdout_done(self, written: Written, error: OSError | None) -> None:
        self._reply(written)
        if error and not self._stdout_failed:
            self._stdout_failed = True
            if error.errno == errno.EPIPE:  # The script finds its own stdout closed, as under python.
                self._reply(CloseStdout(task=written.task))
            self._console.warn(f"cannot write to stdout: {error.strerror}. The output so far is in the log.")
