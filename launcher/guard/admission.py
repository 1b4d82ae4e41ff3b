"""Who may connect. This host's kernel knows its own callers; for others there is a list, or their host."""

import ipaddress
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, as_completed

from launcher.guard import sockets
from launcher.records.protocol import Connection
from launcher.spec.address import LOCALHOST, Address

Verdict = Callable[[bool], None]
# Finds out who called from another host, and calls back with None for our user or else with the stranger.
Referee = Callable[[Connection, Callable[[str | None], None]], None]
_MOST_NAMED = 10
_NAMES_LAST_S = 5
_BETWEEN_LOOKUPS_S = 0.05


class Admission:
    def __init__(
        self,
        tell: Callable[[str], None],
        servers: Collection[str] = (),
        clients: Collection[str] = (),
        referee: Referee | None = None,
    ) -> None:
        """`tell` is called once for each stranger that is turned away.

        Every user of the `clients` is admitted, and of the other hosts that have `servers`. On this host,
        only our own user is, and whoever runs one of the `servers`.
        """
        self._tell, self._referee = tell, referee
        self._told: set[str] = set()
        addresses = list(map(Address.parse, servers))
        self._ports = {each.port for each in addresses if each.machine == LOCALHOST}
        self._clients = _Hosts(clients)
        self._hosts = _Hosts([*clients, *(each.host for each in addresses)])

    def judge(self, connection: Connection, later: Verdict) -> bool | None:
        """Whether to admit the caller. None if the verdict is passed to `later`, maybe on another thread."""
        user, source = sockets.owner(connection), connection.source
        if user is not None and (user == os.geteuid() or user in self._servers_users()):
            return True
        if user is None and (sockets.is_loopback(source) or source == connection.destination):
            return False  # It has hung up already, as a check for an open port does.

        def conclude(stranger: str | None) -> None:
            if stranger and stranger not in self._told and len(self._told) < _MOST_NAMED:
                self._told.add(stranger)
                self._tell(stranger)
            later(stranger is None)

        def if_unlisted() -> None:
            if user is not None:
                conclude(f"the user {sockets.user_name(user)} on {socket.gethostname()}")
            elif self._referee:
                self._referee(connection, conclude)
            else:
                conclude(source)

        # A server's name may stand for this host, whose other users are not welcome for that.
        is_here = user is not None or source in sockets.own_addresses()
        hosts = self._clients if is_here else self._hosts
        hosts.has(source, lambda is_listed: later(True) if is_listed else if_unlisted())
        return None

    def _servers_users(self) -> set[int]:
        return (
            {each.user for each in sockets.listeners() if each.port in self._ports} if self._ports else set()
        )


class _Hosts:
    """An allowlist. Names are resolved on a connection, since containers get addresses as they start."""

    def __init__(self, entries: Collection[str]) -> None:
        self._networks, self._names = [], set()
        for entry in entries:
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                self._names.add(entry)
        self._seen: dict[str, float] = {}  # when a name last had each address
        self._waiting: queue.SimpleQueue[tuple[str, Verdict]] = queue.SimpleQueue()
        if self._names:
            threading.Thread(target=self._look_up, daemon=True).start()

    def has(self, address: str, verdict: Verdict) -> None:
        if self._is_fresh(address) or any(ipaddress.ip_address(address) in each for each in self._networks):
            verdict(True)
        elif self._names:
            self._waiting.put((address, verdict))
        else:
            verdict(False)

    def _is_fresh(self, address: str) -> bool:
        return time.monotonic() - self._seen.get(address, float("-inf")) < _NAMES_LAST_S

    def _look_up(self) -> None:
        pool = ThreadPoolExecutor(16)
        while batch := [self._waiting.get()]:
            while not self._waiting.empty():
                batch.append(self._waiting.get())
            for lookup in as_completed([pool.submit(sockets.resolve, name) for name in self._names]):
                self._seen |= dict.fromkeys(found := lookup.result(), time.monotonic())
                for verdict in [verdict for address, verdict in batch if address in found]:
                    verdict(True)
                if not (batch := [each for each in batch if each[0] not in found]):
                    break
            for _, verdict in batch:
                verdict(False)
            time.sleep(_BETWEEN_LOOKUPS_S * bool(batch))
