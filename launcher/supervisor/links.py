"""The supervisor's line to one host's agent."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Sequence

import msgspec

from launcher import protocol
from launcher.errors import LaunchError
from launcher.events import Clock, Message
from launcher.spec.address import LOCALHOST

Inbox = queue.SimpleQueue[tuple["Link | None", Message]]
_CLOCK_RENEWAL_S = 60


class Closed(Message):
    code: int | None
    stderr: str


class Link:
    def __init__(self, machine: str, command: Sequence[str], inbox: Inbox, pass_fds: Sequence[int]) -> None:
        self.machine = machine
        self.hello: protocol.Hello | None = None
        self.reserved: protocol.Reserved | None = None
        self.closed: Closed | None = None
        self.finished: protocol.Finish | None = None
        self.cut_off = self.lost_files = False
        self.heard = time.monotonic()
        self.clock = Clock(machine, 0, float("inf"))
        self._inbox = inbox
        self._stderr = b""
        far_end, orders = os.pipe()
        try:
            # In a session of its own, so that Ctrl-C reaches us alone and nothing can prompt on the terminal.
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=far_end,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            os.close(orders)
            raise LaunchError(f"cannot run {command[0]}: {error.strerror}. Is it installed?") from None
        finally:
            os.close(far_end)
        self._outbox = protocol.Outbox(orders)
        self.send, self.send_encoded = self._outbox.send, self._outbox.send_encoded
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def is_up(self) -> bool:
        return not (self.closed or self.cut_off)

    def hang_up(self) -> None:
        self._outbox.close()

    def reap(self, deadline: float) -> None:
        try:
            self._process.wait(max(0, deadline - time.monotonic()) if self.hello and not self.cut_off else 0)
        except subprocess.TimeoutExpired:
            if not (self.machine == LOCALHOST and self.hello):  # A warden must live to kill the tasks.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(3)

    def _read(self) -> None:
        assert self._process.stdout
        lines = protocol.Lines()
        with self._process.stdout as stream:
            while chunk := stream.read(1 << 18):
                self.heard, now = time.monotonic(), time.time()
                for line in lines.feed(chunk):
                    try:
                        message = protocol.decode(line)
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        continue  # What a login shell prints.
                    if isinstance(message, protocol.Pong):
                        self._set_clock(message, now)
                    else:
                        if isinstance(message, protocol.Hello):  # So the clock is known before any event.
                            self.send(protocol.Ping())
                        message.time -= self.clock.offset_s
                        self._inbox.put((self, message))
        self._stderr_reader.join(1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)
        self._inbox.put((self, Closed(self._process.returncode, self._stderr.decode(errors="replace"))))

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stream:
            while chunk := stream.read(4096):
                self._stderr = (self._stderr + chunk)[-4096:]

    def _set_clock(self, pong: protocol.Pong, now: float) -> None:
        """The quickest round trip bounds the error best; an old one gives way, since clocks drift."""
        error_s = (now - pong.sent) / 2
        allowance = 2 ** min(20, (now - self.clock.time) // _CLOCK_RENEWAL_S)
        if self.machine != LOCALHOST and 0 <= error_s < self.clock.error_s * allowance:
            self.clock = Clock(self.machine, round(pong.time - pong.sent - error_s, 6), error_s)
            self._inbox.put((None, self.clock))
