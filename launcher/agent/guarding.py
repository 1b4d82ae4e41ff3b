"""A host's guard, and its part in telling other hosts' guards who has called them."""

import itertools
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from launcher.agent.background import in_background
from launcher.guard import sockets
from launcher.guard.admission import Admission
from launcher.records import protocol
from launcher.records.events import Message, Notice
from launcher.records.protocol import Connection

_FOREIGN_FOR_S = 1
_MOST_FOREIGN = 10_000


class Guarding:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._orders: protocol.Guard | None = None
        self._is_installed = False
        # This thread only starts tasks: a call that the filter stopped with the GIL held would hang.
        self._starter = ThreadPoolExecutor(1)
        self._own: set[str] = set()
        self._translated: set[str] = set()
        self._numbers = itertools.count()
        self._asked: dict[int, Callable[[str | None], None]] = {}
        self._foreign: dict[str, float] = {}  # addresses of no host of the run, and when we heard so

    def begin(self, orders: protocol.Guard) -> None:
        from launcher.guard.gate import Gate

        self._orders = orders
        admission = Admission(self._tell_of, orders.attached, referee=self._ask)
        self._gate = Gate(admission, lambda text: self._send(Notice(text)), orders.password)
        self.report_addresses()
        if orders.host_program_fd is not None:
            in_background(self._guard_host_program, socket.socket(fileno=orders.host_program_fd))

    def spawn(self, order: protocol.Spawn, start: Callable[[protocol.Spawn], None]) -> None:
        """Tasks inherit the filter from the thread that starts them, so they are never unguarded."""
        if not self._orders:
            return start(order)
        if not self._is_installed:
            self._starter.submit(self._gate.guard_children, order.closed).result()
            self._is_installed = True
            in_background(self._resolve, order.known_as)
        order.closed, order.password = False, self._orders.password  # The guard ties each port itself.
        self._starter.submit(start, order).result()

    def report_addresses(self) -> None:
        if self._orders and (own := sockets.own_addresses()) != self._own:
            self._own = own
            self._send(protocol.Addresses(sorted(own), sorted(self._translated - own)))

    def identify(self, question: protocol.Identify) -> None:
        """Says who owns a connection's client end. NAT hides one address, but mostly keeps the ports."""
        asked = question.connection
        sources = [asked.source] if asked.source in self._own else self._own
        for destination in (asked.destination, *question.translated):
            users = {sockets.owner(asked._replace(source=each, destination=destination)) for each in sources}
            if found := [user for user in users if user is not None]:
                others = [sockets.user_name(user) for user in found if user != os.geteuid()]
                stranger = f"the user {others[0]} on {socket.gethostname()}" if others else None
                return self._send(protocol.Identified(question, stranger))
        if question.route:
            return self._send(replace(question, is_passed_on=True))
        # With no such socket here, either the caller has hung up, or it only shares our address.
        self._send(protocol.Identified(question, "" if asked.source in self._own else asked.source))

    def identified(self, answer: protocol.Identified) -> None:
        if answer.is_foreign:
            if len(self._foreign) > _MOST_FOREIGN:
                self._foreign = {}
            self._foreign[answer.question.connection.source] = time.monotonic()
        if conclude := self._asked.pop(answer.question.number, None):
            conclude(answer.stranger)

    def _ask(self, connection: Connection, conclude: Callable[[str | None], None]) -> None:
        if time.monotonic() - self._foreign.get(connection.source, float("-inf")) < _FOREIGN_FOR_S:
            return conclude(connection.source)
        self._asked[number := next(self._numbers)] = conclude
        self._send(protocol.Identify(connection, number))

    def _tell_of(self, stranger: str) -> None:
        self._send(Notice(f"turned away {stranger}: only this run's user, on its hosts, may use its ports"))

    def _resolve(self, names: list[str]) -> None:
        found = {each for name in names for each in sockets.resolve(name) if not sockets.is_loopback(each)}
        if translated := found - self._own:
            self._translated = translated
            self._send(protocol.Addresses(sorted(self._own), sorted(translated)))

    def _guard_host_program(self, line: socket.socket) -> None:
        from launcher.guard.listeners import Given

        while fds := socket.recv_fds(line, 1, 1 + Given.MOST)[1]:
            self._gate.watch(fds[0], Given(fds[1:]))
