"""The supervisor's lines to the hosts' agents."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from launcher import protocol
from launcher.backends import Backend
from launcher.errors import LaunchError
from launcher.events import Clock, Message
from launcher.spec.address import LOCALHOST
from launcher.supervisor.orders import Closed

Inbox = queue.SimpleQueue[tuple["Link | None", Message]]
_CLOCK_RENEWAL_S = 60
_AGENT_ENDS_S = 3


class Links:
    def __init__(self, backend: Backend, inbox: Inbox) -> None:
        self.stdin_fd: int | None = None  # The local agent inherits it, for a lead on this machine.
        self._backend, self._inbox = backend, inbox
        self._links: dict[str, Link] = {}
        self._endings: list[threading.Thread] = []

    def connect(self, host: str) -> None:
        command, shared = self._backend.agent_command(host), []
        if host == LOCALHOST:
            with contextlib.suppress(OSError):  # A program that holds a cluster may have no stdin.
                shared.append(os.dup(0))
                self.stdin_fd = shared[0]
        try:
            self._links[host] = Link(host, command, self._inbox, shared)
        except OSError as error:
            raise LaunchError(f"cannot run {command[0]}: {error.strerror}. Is it installed?") from None
        finally:
            for fd in shared:
                os.close(fd)

    def disconnect(self, host: str, is_healthy: bool = False) -> None:
        if link := self._links.pop(host, None):
            self._endings = [each for each in self._endings if each.is_alive()]
            self._endings.append(threading.Thread(target=link.end, args=[is_healthy], daemon=True))
            self._endings[-1].start()

    def close(self) -> None:
        for host in list(self._links):
            self.disconnect(host, is_healthy=True)
        for ending in self._endings:
            ending.join()

    def is_current(self, link: "Link") -> bool:
        return self._links.get(link.machine) is link

    def send(self, host: str, message: Message) -> None:
        self.send_encoded(host, protocol.encode(message))

    def send_encoded(self, host: str, line: bytes) -> None:
        if link := self._links.get(host):
            link.outbox.send_encoded(line)

    def sender(self, host: str) -> Callable[[Message], None]:
        """To this very agent, and to none that follows it."""
        return self._links[host].outbox.send

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """While no loop runs, since an agent ends when it hears nothing."""
        is_over = threading.Event()

        def keep_pinging() -> None:
            while not is_over.wait(0.5):
                self.ping()

        threading.Thread(target=keep_pinging, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def ping(self) -> None:
        for link in list(self._links.values()):
            link.outbox.send(protocol.Ping())

    def silent_s(self) -> dict[str, float]:
        return {host: time.monotonic() - link.heard for host, link in self._links.items()}

    def forgive_silence(self) -> None:
        for link in self._links.values():
            link.heard = time.monotonic()

    def local_pid(self) -> int | None:
        return link.process.pid if (link := self._links.get(LOCALHOST)) else None


class Link:
    def __init__(self, machine: str, command: Sequence[str], inbox: Inbox, pass_fds: Sequence[int]) -> None:
        self.machine = machine
        self.heard = time.monotonic()
        self.clock = Clock(machine, 0, float("inf"))
        self._inbox = inbox
        self._stderr = b""
        self._has_spoken = False
        far_end, orders = os.pipe()
        try:
            # In a session of its own, so that Ctrl-C reaches us alone and nothing can prompt on the terminal.
            self.process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=far_end,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError:
            os.close(orders)
            raise
        finally:
            os.close(far_end)
        self.outbox = protocol.Outbox(orders)
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()
        threading.Thread(target=self._read, daemon=True).start()

    def end(self, is_healthy: bool) -> None:
        self.outbox.close()
        is_local = (
            self.machine == LOCALHOST
        )  # Then the process is a reaper, which must live to kill the tasks.
        try:
            self.process.wait(_AGENT_ENDS_S if is_healthy or is_local else 0)
        except subprocess.TimeoutExpired:
            if not (is_local and self._has_spoken):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_AGENT_ENDS_S)

    def _read(self) -> None:
        assert self.process.stdout
        lines = protocol.Lines()
        with self.process.stdout as stream:
            while chunk := stream.read(1 << 18):
                self.heard, now, self._has_spoken = time.monotonic(), time.time(), True
                for line in lines.feed(chunk):
                    try:
                        message = protocol.decode(line)
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        continue  # What a login shell prints.
                    if isinstance(message, protocol.Pong):
                        self._set_clock(message, now)
                    else:
                        if isinstance(message, protocol.Hello):  # So the clock is known before any event.
                            self.outbox.send(protocol.Ping())
                        message.time -= self.clock.offset_s
                        self._inbox.put((self, message))
        self._stderr_reader.join(1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2)
        self._inbox.put((self, Closed(self.process.returncode, self._stderr.decode(errors="replace"))))

    def _read_stderr(self) -> None:
        assert self.process.stderr
        with self.process.stderr as stream:
            while chunk := stream.read(4096):
                self._stderr = (self._stderr + chunk)[-4096:]

    def _set_clock(self, pong: protocol.Pong, now: float) -> None:
        """The quickest round trip bounds the error best; an old one gives way, since clocks drift."""
        error_s = (now - pong.sent) / 2
        allowance = 2 ** min(20, (now - self.clock.time) // _CLOCK_RENEWAL_S)
        if self.machine != LOCALHOST and 0 <= error_s < self.clock.error_s * allowance:
            self.clock = Clock(self.machine, round(pong.time - pong.sent - error_s, 6), error_s)
            self._inbox.put((None, self.clock))
