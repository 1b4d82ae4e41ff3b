"""What the kernel knows of this host's TCP sockets, through its sock_diag interface."""

import contextlib
import errno
import ipaddress
import os
import pwd
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from launcher.records.protocol import Connection

_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _DUMP, _TCP_LISTEN = 4, 20, 1, 0x300, 10


class Listener(NamedTuple):
    inode: int
    host: str
    port: int
    user: int
    has_device: bool


def plain(host: str) -> str:
    """An IP address in one spelling: with no scope, and an IPv4 address as such."""
    ip = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(ip, "ipv4_mapped", None) or ip)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(plain(host)).is_loopback


def own_addresses() -> set[str]:
    entries = (entry for each in psutil.net_if_addrs().values() for entry in each)
    return {plain(each.address) for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)}


def resolve(name: str) -> set[str]:
    with contextlib.suppress(OSError, UnicodeError):
        return {plain(str(found[4][0])) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)}
    return set()


def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def of_process(pid: int | str) -> dict[int, int]:
    """A process's sockets: the inode of each descriptor."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (link := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    found[int(name)] = int(link[8:-1])
    return found


def listeners() -> Iterator[Listener]:
    """The host's listening TCP sockets. Polling /proc/net/tcp would cost several percent of a core."""
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        for record in _ask(_DUMP, struct.pack("=BBxxI48x", family, socket.IPPROTO_TCP, 1 << _TCP_LISTEN)):
            device, user, inode = struct.unpack_from("=I20xII", record, 40)
            host, port = socket.inet_ntop(family, record[8 : 8 + size]), int.from_bytes(record[4:6], "big")
            yield Listener(inode, host, port, user, bool(device))


def owner(connection: Connection) -> int | None:
    """The user who holds the connection's calling end, if that is on this host and still open."""
    ends = [ipaddress.ip_address(host) for host in (connection.source, connection.destination)]
    if ends[0].version != ends[1].version:
        return None
    family = socket.AF_INET if ends[0].version == 4 else socket.AF_INET6
    ports = connection.source_port, connection.destination_port
    request = struct.pack("=BBxxi", family, socket.IPPROTO_TCP, -1)
    request += struct.pack("!HH16s16s4xq", *ports, ends[0].packed, ends[1].packed, -1)
    for record in _ask(0, request):
        user, inode = struct.unpack_from("=II", record, 64)
        # A closed socket has no inode and reads as root's. A listener answers for any peer.
        if inode and record[1] != _TCP_LISTEN:
            return int(user)
    return None


def _ask(flags: int, request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(request), _BY_FAMILY, _REQUEST | flags) + request)
        while True:
            data, offset = kernel.recv(1 << 16), 0
            while offset < len(data):
                length, kind = struct.unpack_from("=IH", data, offset)
                if kind != _BY_FAMILY:
                    if (code := -struct.unpack_from("=i", data, offset + 16)[0]) not in (0, errno.ENOENT):
                        raise OSError(code, os.strerror(code))
                    return
                yield data[offset + 16 : offset + length]
                offset += length
            if not flags:
                return
