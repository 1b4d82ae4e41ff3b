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
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from launcher.agent import port_lock
from launcher.agent.background import in_background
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


class Firewall:
    def __init__(self, send: Callable[[Message], None], ask_tasks: Callable[[], None]) -> None:
        """`ask_tasks` has each task lock itself, for where we may not borrow its sockets."""
        self._send, self._ask_tasks = send, ask_tasks
        self._unopened: dict[int, str] = {}  # tasks, by their ports
        self._is_closed = False
        self._has_work = threading.Event()
        self._judged: set[int] = set()
        self._first_seen: dict[int, float] = {}
        in_background(self._watch)

    def expect(self, ports: dict[int, str], closed: bool) -> None:
        self._unopened.update(ports)
        self._is_closed = closed
        self._has_work.set()

    def _watch(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            try:
                if sys.platform == "linux":
                    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
                        while self._is_closed or self._unopened:
                            self._look(kernel)
                            time.sleep(_INTERVAL_S)
                    continue
            except OSError as error:
                if self._is_closed:
                    text = f"ports that scripts open may be reachable from other hosts: {error.strerror}"
                    self._send(Notice(text))
            while self._unopened:  # We cannot tell, so nobody is to be blamed for it.
                self._send(Listening(task=self._unopened.popitem()[1]))

    def _look(self, kernel: socket.socket) -> None:
        current = list(_listeners(kernel))
        for listener in current:
            if task := self._unopened.pop(listener.port, None):
                self._send(Listening(task=task))
        exposed = {each.inode: each.port for each in current if self._is_closed and each.exposed}
        self._judged &= set(exposed)
        if new := set(exposed) - self._judged:
            ours = _lock_owners(new)
            self._judged |= new - ours
            for inode in ours & set(self._first_seen):
                self._ask_tasks()
                if time.monotonic() - self._first_seen[inode] > _WARN_AFTER_S:
                    self._judged.add(inode)
                    self._send(Notice(f"port {exposed[inode]} is open to other hosts: cannot lock it"))
            self._first_seen = {inode: self._first_seen.get(inode, time.monotonic()) for inode in ours}


def _listeners(kernel: socket.socket) -> Iterator[Listener]:
    """Asks the kernel for listeners alone. Reading /proc/net/tcp this often would cost percents of a core."""
    for family, address_size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        request = struct.pack("=BBxxI48x", family, socket.IPPROTO_TCP, 1 << _TCP_LISTEN)
        kernel.send(struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
        for record in _replies(kernel):
            host = socket.inet_ntop(family, record[8 : 8 + address_size])
            device, inode = struct.unpack_from("=I24xI", record, 40)
            exposed = not device and not port_lock.is_loopback(host)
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
        if owned := inodes & set(port_lock.socket_fds(process.pid).values()):
            ours |= owned
            with contextlib.suppress(OSError):
                handle = os.pidfd_open(process.pid)
                port_lock.lock(process.pid, functools.partial(_borrow, handle))
                os.close(handle)
    return ours


def _borrow(process: int, fd: int) -> int:
    copy: int = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_GETFD, process, fd, 0)
    if copy < 0:
        raise OSError(ctypes.get_errno(), "pidfd_getfd")
    return copy
