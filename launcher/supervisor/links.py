"""The supervisor's lines to the hosts' agents."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from launcher.backends import Backend
from launcher.backends.lines import Line, LocalLine
from launcher.backends.local import LOCAL_AGENT
from launcher.records import pipes, protocol
from launcher.records.events import Clock, Message
from launcher.spec.address import LOCALHOST
from launcher.supervisor.orders import Closed, Tick

Inbox = queue.SimpleQueue[tuple["Link | None", Message]]
_CLOCK_RENEWAL_S = 60


class Links:
    def __init__(self, backend: Backend, inbox: Inbox, host_program_fd: int | None = None) -> None:
        self._inherited = [] if host_program_fd is None else [host_program_fd]
        self.stdin_fd: int | None = None  # The local agent inherits it, for a lead on this machine.
        self._backend, self._inbox = backend, inbox
        self._links: dict[str, Link] = {}
        self._local: LocalLine | None = None
        self._endings: list[threading.Thread] = []

    def connect(self, host: str) -> None:
        line = self._connect_here() if host == LOCALHOST else self._backend.connect(host)
        self._links[host] = Link(host, line, self._inbox)

    def _connect_here(self) -> Line:
        shared = []
        with contextlib.suppress(OSError):  # A program that holds a cluster may have no stdin.
            shared.append(os.dup(0))
            self.stdin_fd = shared[0]
        self._local = LocalLine(LOCAL_AGENT)
        try:
            self._local.start([*shared, *self._inherited])
        finally:
            for fd in shared:
                os.close(fd)
        return self._local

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
        if link := self._links.get(host):
            link.outbox.send(message)

    def sender(self, host: str) -> Callable[[Message], None]:
        """A function that sends to the host's present agent, and never to one that replaces it."""
        return self._links[host].outbox.send

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Pings the agents while no loop runs, since an agent ends when it hears nothing."""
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

    def tick(self, is_patient: bool) -> Tick:
        """How long each host has been silent. With `is_patient`, only silence that is its fault counts."""
        tick = Tick()
        for host, link in self._links.items():
            if (broken_s := link.line.broken_s() if is_patient else None) is not None:
                link.heard = time.monotonic() - broken_s
            tick.silent_s[host] = time.monotonic() - link.heard
            tick.is_in_doubt |= broken_s is not None
        return tick

    def forgive_silence(self) -> None:
        for link in self._links.values():
            link.heard = time.monotonic()

    def local_pid(self) -> int | None:
        process = self._local.process if self._local and LOCALHOST in self._links else None
        return process.pid if process else None


class Link:
    def __init__(self, machine: str, line: Line, inbox: Inbox) -> None:
        self.machine, self.line = machine, line
        self.heard = time.monotonic()
        self.clock = Clock(machine, 0, float("inf"))
        self._inbox = inbox
        self.outbox = pipes.Outbox(line.orders)
        threading.Thread(target=self._read, daemon=True).start()

    def end(self, is_healthy: bool) -> None:
        self.outbox.close()
        self.line.end(is_healthy)

    def _read(self) -> None:
        lines = pipes.Lines()
        for chunk in self.line.chunks():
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
                        self.outbox.send(protocol.Ping())
                    message.time -= self.clock.offset_s
                    self._inbox.put((self, message))
        self._inbox.put((self, Closed(*self.line.ending())))

    def _set_clock(self, pong: protocol.Pong, now: float) -> None:
        """Estimates the host's clock from the quickest round trip. Old ones expire, since clocks drift."""
        error_s = (now - pong.sent) / 2
        allowance = 2 ** min(20, (now - self.clock.time) // _CLOCK_RENEWAL_S)
        if self.machine != LOCALHOST and 0 <= error_s < self.clock.error_s * allowance:
            self.clock = Clock(self.machine, round(pong.time - pong.sent - error_s, 6), error_s)
            self._inbox.put((None, self.clock))
