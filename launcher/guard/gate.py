"""The guard's loop. It accepts for the guarded processes, and holds each connection until it is judged.

Nothing here waits for a caller or a verdict, so strangers cannot hold up a server.
"""

import collections
import contextlib
import errno
import hmac
import os
import queue
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from launcher.guard import listeners, loopback, seccomp, sockets
from launcher.guard.admission import Admission
from launcher.guard.listeners import Borrowed
from launcher.guard.seccomp import Call, Trap
from launcher.records.protocol import Connection

# Python's own servers accept with other flags, and are left alone.
GRPC_ACCEPT = Trap("accept4", {3: os.O_NONBLOCK | os.O_CLOEXEC})
_AT_A_TIME = 32
_SWEEP_S = 0.1
_GREETING_S = 2
_UNJUDGED_S = 60
_ESTABLISHED = 1


@dataclass(eq=False)
class _Caller:
    sock: socket.socket
    connection: Connection
    listener: int  # its inode
    address: tuple[socket.AddressFamily, tuple[object, ...]]  # where we can reach that listener
    since: float


class Gate:
    def __init__(self, admission: Admission, say: Callable[[str], None], password: str = "") -> None:
        """A caller that begins with HTTP's CONNECT to `password` needs no other proof."""
        self._is_loopback_only = False
        self._admission, self._say, self._password = admission, say, password.encode()
        self._filters: dict[int, Borrowed] = {}
        self._ungreeted: dict[int, _Caller] = {}
        self._held: dict[_Caller, None] = {}  # the oldest first
        self._admitted: dict[int, collections.deque[_Caller]] = collections.defaultdict(collections.deque)
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wakeup, self._events = os.eventfd(0), select.epoll()
        self._events.register(self._wakeup, select.EPOLLIN)
        threading.Thread(target=self._serve, daemon=True).start()

    def guard_threads(self) -> None:
        """Guards the threads that this thread starts from now on."""
        self.watch(seccomp.install([GRPC_ACCEPT]), Borrowed())

    def guard_children(self, is_loopback_only: bool) -> None:
        """Guards the processes that this thread starts from now on, and their descendants."""
        self._is_loopback_only = is_loopback_only
        source = Borrowed() if listeners.can_borrow() else listeners.Substituted()
        traps = [GRPC_ACCEPT, *source.traps, *[Trap("listen")] * is_loopback_only]
        self.watch(seccomp.install(traps), source)

    def watch(self, notifications: int, source: Borrowed) -> None:
        self._filters[notifications] = source
        self._events.register(notifications, select.EPOLLIN)

    def _serve(self) -> None:
        is_busy, swept = False, 0.0
        while True:
            for fd, event in self._events.poll(_SWEEP_S if is_busy else None):
                with contextlib.suppress(OSError):  # A process or a caller has gone meanwhile.
                    self._handle(fd, event)
            is_busy = True
            if time.monotonic() - swept >= _SWEEP_S:
                swept, is_busy = time.monotonic(), self._sweep()

    def _handle(self, fd: int, event: int) -> None:
        if fd == self._wakeup:
            os.eventfd_read(fd)
            while not self._errands.empty():
                self._errands.get()()
        elif fd in self._ungreeted:
            self._hear_greeting(self._ungreeted[fd])
        elif fd in self._filters and event & select.EPOLLIN:
            self._answer(Call(fd), self._filters[fd])
        elif self._filters.pop(fd, None):  # No process has this filter any more.
            self._events.unregister(fd)
            os.close(fd)

    def _answer(self, call: Call, source: Borrowed) -> None:
        try:
            if listeners.tcp_family(call):
                source.notice(call)
                if call.name == "accept4" and call.open_flags & os.O_NONBLOCK:
                    with source.get(call) as listener:
                        return self._accept(call, listener)
                if call.name == "listen" and self._is_loopback_only:
                    with source.get(call) as listener:
                        loopback.tie(listener)
        except OSError as error:
            if isinstance(error, PermissionError):
                self._say(f"a port of the run admits nobody, since it cannot be guarded: {error.strerror}")
            if call.name == "accept4":
                return call.fail(error.errno or errno.EPERM)
        call.proceed()

    def _accept(self, call: Call, listener: socket.socket) -> None:
        inode = os.fstat(listener.fileno()).st_ino
        for _ in range(_AT_A_TIME):
            if self._admitted.get(inode):
                return self._hand_in(call, self._admitted[inode])
            sock, peer = listener.accept()  # Its BlockingIOError is the call's answer.
            own = sock.getsockname()
            connection = Connection(sockets.plain(peer[0]), peer[1], sockets.plain(own[0]), own[1])
            caller = _Caller(sock, connection, inode, (listener.family, own), time.monotonic())
            self._held[caller] = None
            if self._password:
                self._ungreeted[sock.fileno()] = caller
                self._events.register(sock, select.EPOLLIN)
            else:
                self._judge(caller, is_accepting=True)
        call.fail(errno.EINTR)  # The server calls again, and other servers have their turn meanwhile.

    def _hand_in(self, call: Call, admitted: collections.deque[_Caller]) -> None:
        caller = admitted[0]
        # A connection that was reset may have been judged by another one that took its ports.
        if caller.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _ESTABLISHED:
            self._drop(caller)
            return call.fail(errno.EINTR)
        if call.arguments[1]:
            address = _sockaddr(caller.sock)
            call.write(call.arguments[1], address[: call.read_int(call.arguments[2])])
            call.write(call.arguments[2], struct.pack("i", len(address)))
        caller.sock.setblocking(False)
        call.return_socket(caller.sock)
        self._drop(caller)

    def _hear_greeting(self, caller: _Caller) -> None:
        self._events.unregister(caller.sock)
        del self._ungreeted[caller.sock.fileno()]
        expected, heard = b"CONNECT %s " % self._password, b""
        with contextlib.suppress(OSError):
            heard = caller.sock.recv(1024, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        if hmac.compare_digest(heard[: len(expected)], expected) and heard.endswith(b"\r\n\r\n"):
            caller.sock.recv(len(heard))
            caller.sock.send(b"HTTP/1.0 200 OK\r\n\r\n")
            self._conclude(caller, True)
        else:
            self._judge(caller)

    def _judge(self, caller: _Caller, is_accepting: bool = False) -> None:
        def later(is_welcome: bool) -> None:
            self._errands.put(lambda: self._conclude(caller, is_welcome))
            os.eventfd_write(self._wakeup, 1)

        if (is_welcome := self._admission.judge(caller.connection, later)) is not None:
            self._conclude(caller, is_welcome, is_accepting)

    def _conclude(self, caller: _Caller, is_welcome: bool, is_accepting: bool = False) -> None:
        if not is_welcome or caller not in self._held:
            return self._drop(caller)
        self._admitted[caller.listener].append(caller)
        if not is_accepting:  # A server accepts only when a connection arrives, so make one and close it.
            with contextlib.suppress(OSError), socket.socket(caller.address[0]) as knock:
                knock.setblocking(False)
                knock.connect_ex(caller.address[1])

    def _drop(self, caller: _Caller) -> None:
        self._held.pop(caller, None)
        if caller in self._admitted[caller.listener]:
            self._admitted[caller.listener].remove(caller)
        if not self._admitted[caller.listener]:
            del self._admitted[caller.listener]
        caller.sock.close()

    def _sweep(self) -> bool:
        """Drops callers and sockets that have timed out or closed. Returns whether any are left."""
        now = time.monotonic()
        for caller in [each for each in self._ungreeted.values() if now - each.since > _GREETING_S]:
            with contextlib.suppress(OSError):
                self._hear_greeting(caller)
        while self._held and now - (oldest := next(iter(self._held))).since > _UNJUDGED_S:
            self._drop(oldest)
        return any([source.sweep() for source in list(self._filters.values())]) or bool(self._held)


def _sockaddr(sock: socket.socket) -> bytes:
    host, port, *rest = sock.getpeername()
    head = struct.pack("=H", sock.family) + struct.pack("!H", port)
    packed = socket.inet_pton(sock.family, host.partition("%")[0])
    return head + (bytes(4) + packed + struct.pack("=I", rest[1]) if rest else packed + bytes(8))
