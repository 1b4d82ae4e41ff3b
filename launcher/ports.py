"""Holding ports for tasks that have not started yet."""

import contextlib
import errno
import os
import socket
import sys

import psutil

from launcher.errors import LaunchError
from launcher.text import shorten


class Reservations:
    """A socket that is bound with SO_REUSEADDR but not listening keeps a port; TensorFlow binds over it."""

    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def reserve(self, port: int | None) -> int:
        try:
            holder = self._hold(any_interface())
            # Set late for a free port, so that the kernel picks one that nobody else holds.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
            holder.bind(("", port or 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            held = int(holder.getsockname()[1])
            if sys.platform == "linux":
                # Another launch could bind over our socket too, so the port is also claimed by name.
                self._hold(socket.socket(socket.AF_UNIX)).bind(f"\0{_claim(held)}")
        except OSError as error:
            if port and error.errno == errno.EADDRINUSE:
                raise LaunchError(
                    f"port {port} is taken by {_owner(port)}. "
                    "Stop that, or leave the port out of the spec to get a free one."
                ) from None
            raise LaunchError(
                f"cannot use {f'port {port}' if port else 'a port'}: {error.strerror}"
            ) from None
        return held

    def make_way(self) -> None:
        """Frees the ports before servers start, except on Linux, where they can bind over our sockets."""
        while self._held and sys.platform != "linux":
            self._held.pop().close()

    def _hold(self, sock: socket.socket) -> socket.socket:
        self._held.append(sock)
        return sock


def _claim(port: int) -> str:
    return f"tf-launch-port-{port}"


def any_interface() -> socket.socket:
    """An unbound TCP socket that takes IPv6 too, where the host has it."""
    if not socket.has_dualstack_ipv6():
        return socket.socket()
    sock = socket.socket(socket.AF_INET6)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
    return sock


def _owner(port: int) -> str:
    with contextlib.suppress(psutil.Error):
        for claim in psutil.net_connections("unix"):
            if str(claim.laddr) == f"@{_claim(port)}" and claim.pid not in (None, os.getpid()):
                return f"another launch (its agent has pid {claim.pid})"
        users = [c for c in psutil.net_connections("tcp") if c.laddr and c.laddr.port == port and c.pid]
        for user in sorted(users, key=lambda connection: connection.status != psutil.CONN_LISTEN):
            return f"pid {user.pid} ({shorten(' '.join(psutil.Process(user.pid).cmdline()), 80)})"
    return "a process that this user cannot see"
