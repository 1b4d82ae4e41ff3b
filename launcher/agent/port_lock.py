"""Closing a process's listening sockets to other hosts, without root. Linux only."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable, Collection


def socket_fds(pid: int | str) -> dict[int, int]:
    """A process's sockets: the inode of each descriptor."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (link := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    found[int(name)] = int(link[8:-1])
    return found


def lock(
    pid: int | str = "self", duplicate: Callable[[int], int] = os.dup, spared: Collection[int] = ()
) -> None:
    """Tie each TCP listener to the loopback device, then drop whoever connected from outside first."""
    ports = set()
    for closing_listeners in (True, False):
        for fd in [fd for fd, inode in socket_fds(pid).items() if inode not in spared]:
            with contextlib.suppress(OSError), _borrow(duplicate(fd)) as sock:
                if sock.family not in (socket.AF_INET, socket.AF_INET6) or sock.type != socket.SOCK_STREAM:
                    continue
                port = sock.getsockname()[1]
                if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    ports.add(port)
                    if closing_listeners and not is_loopback(sock.getsockname()[0]):
                        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                elif not closing_listeners and port in ports and not is_loopback(sock.getpeername()[0]):
                    sock.shutdown(socket.SHUT_RDWR)


def is_loopback(host: str) -> bool:
    ip = ipaddress.ip_address(host)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def _borrow(fd: int) -> socket.socket:
    # A copy shares its blocking mode with the original, and Python changes that if a default timeout is set.
    try:
        blocking = os.get_blocking(fd)
        sock = socket.socket(fileno=fd)
        os.set_blocking(fd, blocking)
    except OSError:
        os.close(fd)
        raise
    return sock
