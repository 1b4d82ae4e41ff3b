"""Starting a host's task processes, with their pipes."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import termios
import tty
from collections.abc import Sequence
from pathlib import Path

import msgspec

from launcher.agent.forking import way_to_start
from launcher.protocol import USER_SIGNALS, Process, Start, Stream
from launcher.task.orders import Descriptors, Orders, with_grpc_options

# Not `-m`: the working directory must not shadow a module. The script's own folder is added later.
_BOOT = "import sys; sys.path[:] = filter(None, sys.path); from launcher.task.start import main; main()"
_NOT_INHERITED = ("TF_CONFIG", "LAUNCH_TARGET")


class Child:
    """One task's process, from the agent's side."""

    def __init__(self, process: Process, terminals: dict[Stream, tuple[int, int]]) -> None:
        self.process = process
        self.pid: int | None = None
        self.exited = False
        self.channel, far_channel = socket.socketpair()
        self.streams: dict[Stream, int] = {}
        far_ends = []
        for stream in ("stdout", "stderr", "stack"):
            self.streams[stream], far_end = _pipe(terminals.get(stream) if process.lead else None)
            os.set_blocking(self.streams[stream], False)
            far_ends.append(far_end)
        self.far_ends = Descriptors(far_channel.detach(), *far_ends)

    def signal(self, number: int) -> None:
        """As from a terminal, the processes that the task started get it too, unless it is a request."""
        if self.pid and not self.exited:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.kill if number in USER_SIGNALS else os.killpg)(self.pid, number)


class Spawner:
    """Starts one interpreter for all the children that can share an import of TensorFlow."""

    def __init__(self, start: Start, stdin: int, open_files: int) -> None:
        self._start, self._stdin, self._open_files = start, stdin, open_files
        self._way = way_to_start(Path(start.cwd, start.script)) if start.script else "late"
        # Kept, or Python would reap them and take their exit status from us.
        self._interpreters: list[subprocess.Popen[bytes]] = []

    def spawn(self, children: Sequence[Child]) -> dict[int, list[Child]]:
        """Returns the children of each interpreter, by its pid."""
        groups: dict[object, list[Child]] = {}
        for child in children:
            shares = sys.platform == "linux" and (child.process.args is None or self._way == "fork")
            groups.setdefault(frozenset(child.process.env.items()) if shares else child, []).append(child)
        return {self._interpreter(group, isinstance(key, frozenset)): group for key, group in groups.items()}

    def _interpreter(self, group: list[Child], fork: bool) -> int:
        start = msgspec.structs.replace(self._start, processes=[child.process for child in group])
        far_ends = [child.far_ends for child in group]
        orders = Orders(start, far_ends, fork, self._way == "early", self._open_files)
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        # In a file, not in arguments, where `ps` would show secrets.
        with tempfile.TemporaryFile() as file:
            file.write(msgspec.json.encode(orders))
            file.seek(0)
            interpreter = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(file.fileno())],
                stdin=self._stdin if any(child.process.lead for child in group) else subprocess.DEVNULL,
                stdout=far_ends[0].stdout,
                stderr=far_ends[0].stderr,
                pass_fds=[file.fileno(), *(fd for ends in far_ends for fd in ends)],
                env=with_grpc_options(inherited | group[0].process.env),
                cwd=start.cwd,
                start_new_session=True,
            )
        for ends in far_ends:
            for fd in ends:
                os.close(fd)
        self._interpreters.append(interpreter)
        return interpreter.pid


def _pipe(terminal: tuple[int, int] | None) -> tuple[int, int]:
    if terminal is None:
        return os.pipe()
    near, far = os.openpty()
    tty.setraw(far)  # The user's own terminal translates line ends.
    termios.tcsetwinsize(far, (terminal[1], terminal[0]))
    return near, far
