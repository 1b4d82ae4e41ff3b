"""The bytes to an agent and from it. Most back ends have a process that carries them."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from launcher.errors import LaunchError

_AGENT_ENDS_S = 3


class Line(Protocol):
    orders: int  # a pipe, which its writer closes

    def chunks(self) -> Iterator[bytes]: ...

    def ending(self) -> tuple[int | None, str]:
        """The exit code and the last of stderr. Call it after the last chunk."""

    def end(self, is_healthy: bool) -> None: ...

    def broken_s(self) -> float | None:
        """While the line reconnects, the seconds that count as the host's silence. Otherwise None."""


class ProcessLine:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        far_end, self.orders = os.pipe()
        self._far_end = os.fdopen(far_end, "rb")  # Kept, so that a process can be started again.
        self._stderr = b""
        self._has_spoken = self._is_ended = False
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, pass_fds: Sequence[int] = ()) -> None:
        try:
            # In a session of its own, so that Ctrl-C reaches us alone and nothing can prompt on the terminal.
            self.process = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=self._far_end,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise LaunchError(f"cannot run {self._command[0]}: {error.strerror}. Is it installed?") from None
        self._stderr = b""
        self._stderr_reader = threading.Thread(target=self._read_stderr, args=[self.process], daemon=True)
        self._stderr_reader.start()

    def chunks(self) -> Iterator[bytes]:
        with self._far_end:
            yield from self._output()

    def ending(self) -> tuple[int | None, str]:
        if not self.process:
            return None, ""
        self._stderr_reader.join(1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2)
        return self.process.returncode, self._stderr.decode(errors="replace")

    def end(self, is_healthy: bool) -> None:
        self._is_ended = True
        if self.process and not self._has_ended_within(_AGENT_ENDS_S if is_healthy else 0):
            self._kill()
            self._has_ended_within(_AGENT_ENDS_S)

    def broken_s(self) -> None:
        return None

    def _output(self) -> Iterator[bytes]:
        assert self.process and self.process.stdout
        with self.process.stdout as stream:
            while chunk := stream.read(1 << 18):
                self._has_spoken = True
                yield chunk

    def _kill(self) -> None:
        assert self.process
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def _has_ended_within(self, seconds: float) -> bool:
        assert self.process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None

    def _read_stderr(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stderr
        with process.stderr as stream:
            while chunk := stream.read(4096):
                self._stderr = (self._stderr + chunk)[-4096:]


class LocalLine(ProcessLine):
    """The line to this machine's agent. Its process is the reaper, which must live to kill the tasks."""

    def end(self, is_healthy: bool) -> None:
        super().end(is_healthy=True)

    def _kill(self) -> None:
        if not self._has_spoken:
            super()._kill()
