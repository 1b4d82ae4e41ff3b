"""Notices new listening sockets, and closes those of the run's processes to other hosts. Linux only.

This is done from outside because a script that waits for its peers holds the GIL, and because the
processes that a script starts have none of our code in them.
"""

import contextlib
import ctypes
import functools
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from launcher import listeners
from launcher.events import Message, Notice
from launcher.protocol import Listening

_INTERVAL_S = 0.05
_WARN_AFTER_S = 3
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _TCP_LISTEN = 4, 20, 0x301, 10
_SYS_PIDFD_GETFD = 438


class Listener(NamedTuple):
    inode: int
    port: int
    exposed: bool


def watch(
    ports: dict[str, int], closed: bool, send: Callable[[Message], None], ask_tasks: Callable[[], None]
) -> None:
    """`ask_tasks` has each task lock itself, for where we may not borrow its sockets."""
    unopened = {port: task for task, port in ports.items()}
    judged: set[int] = set()
    first_seen: dict[int, float] = {}
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            while closed or unopened:
                current = list(_listeners(kernel))
                for listener in current:
                    if task := unopened.pop(listener.port, None):
                        send(Listening(task=task))
                exposed = {each.inode: each.port for each in current if closed and each.exposed}
                judged &= set(exposed)
                if new := set(exposed) - judged:
                    ours = _lock_owners(new)
                    judged |= new - ours
                    for inode in ours & set(first_seen):
                        ask_tasks()
                        if time.monotonic() - first_seen[inode] > _WARN_AFTER_S:
                            judged.add(inode)
                            send(Notice(f"port {exposed[inode]} is open to other hosts: cannot lock it"))
                    first_seen = {inode: first_seen.get(inode, time.monotonic()) for inode in ours}
                time.sleep(_INTERVAL_S)
    except OSError as error:
        if closed:
            send(Notice(f"ports that scripts open may be reachable from other hosts: {error.strerror}"))
        for task in unopened.values():  # We cannot tell, so nobody is to be blamed for it.
            send(Listening(task=task))


def _listeners(kernel: socket.socket) -> Iterator[Listener]:
    """Asks the kernel for listeners alone. Reading /proc/net/tcp this often would cost percents of a core."""
    for family, address_size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        request = struct.pack("=BBxxI48x", family, socket.IPPROTO_TCP, 1 << _TCP_LISTEN)
        kernel.send(struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
        for record in _replies(kernel):
            host = socket.inet_ntop(family, record[8 : 8 + address_size])
            device, inode = struct.unpack_from("=I24xI", record, 40)
            exposed = not device and not listeners.is_loopback(host)
            yield Listener(inode, int.from_bytes(record[4:6], "big"), exposed)


def _replies(kernel: socket.socket) -> Iterator[bytes]:
    while True:
        data, offset = kernel.recv(1 << 16), 0
        while offset < len(data):
            length, kind = struct.unpack_from("=IH", data, offset)
            if kind != _SOCK_DIAG_BY_FAMILY:
                if code := -struct.unpack_from("=i", data, offset + 16)[0]:
                    raise OSError(code, os.strerror(code))
                return
            yield data[offset + 16 : offset + length]
            offset += length


def _lock_owners(inodes: set[int]) -> set[int]:
    """Lock the descendants that own any of these sockets, and return the sockets that they own."""
    ours: set[int] = set()
    for process in psutil.Process().children(recursive=True):
        if owned := inodes & set(listeners.socket_fds(process.pid).values()):
            ours |= owned
            with contextlib.suppress(OSError):
                handle = os.pidfd_open(process.pid)
                listeners.lock(process.pid, functools.partial(_borrow, handle))
                os.close(handle)
    return ours


def _borrow(process: int, fd: int) -> int:
    copy: int = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_GETFD, process, fd, 0)
    if copy < 0:
        raise OSError(ctypes.get_errno(), "pidfd_getfd")
    return copy
