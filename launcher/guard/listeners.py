"""Getting hold of the socket that another process listens on."""

import contextlib
import ctypes
import errno
import os
import socket

import psutil

from launcher.guard import sockets
from launcher.guard.seccomp import Call, Trap

_SYS_PIDFD_GETFD = 438
_FAMILIES = {b"TCP\0": socket.AF_INET, b"TCPv6\0": socket.AF_INET6}
_OPTIONS_BEFORE_BIND = (
    (socket.SOL_SOCKET, socket.SO_REUSEADDR),
    (socket.SOL_SOCKET, socket.SO_REUSEPORT),
    (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY),
)
_MOST_UNBOUND = 1000


def borrow(pid: int, fd: int) -> int:
    """A copy of a process's descriptor."""
    if pid == os.getpid():
        return os.dup(fd)
    return _copy(pid, fd)


def can_borrow() -> bool:
    """Whether pidfd_getfd works here. Docker and Kubernetes forbid it."""
    with contextlib.suppress(OSError), socket.socket() as sock:
        os.close(_copy(os.getpid(), sock.fileno()))
        return True
    return False


def tcp_family(call: Call) -> socket.AddressFamily | None:
    """The address family of the call's socket, or None if that is not a TCP socket."""
    try:
        return _FAMILIES.get(os.getxattr(call.socket_path, "system.sockprotoname"))
    except PermissionError:
        raise
    except OSError:
        return None


class Borrowed:
    """Copies a listener from its process whenever it is needed."""

    traps: tuple[Trap, ...] = ()

    def notice(self, call: Call) -> None:
        """Is called for each intercepted call on a TCP socket, before that call goes on."""

    def get(self, call: Call) -> socket.socket:
        """A copy of the call's listening socket, which the caller must close."""
        return socket.socket(fileno=borrow(call.process, call.fd))

    def sweep(self) -> bool:
        """Closes the sockets that their process has closed. Returns whether any are still held."""
        return False


class Given(Borrowed):
    """The listeners of one port, which their process has sent us."""

    MOST = 250  # A message holds 253 descriptors.

    def __init__(self, listeners: list[int]) -> None:
        self._by_inode = {os.fstat(fd).st_ino: socket.socket(fileno=fd) for fd in listeners}

    def get(self, call: Call) -> socket.socket:
        if not (listener := self._by_inode.get(os.stat(call.socket_path).st_ino)):
            raise OSError(errno.EBADF, "its number has gone to another socket")
        return socket.socket(fileno=os.dup(listener.fileno()))


class Substituted(Borrowed):
    """Where nothing can be borrowed, a socket is exchanged for one of ours just before it is bound."""

    traps = (
        Trap("bind"),
        Trap("listen"),
        *(Trap("setsockopt", {1: level, 2: option}) for level, option in _OPTIONS_BEFORE_BIND),
    )

    def __init__(self) -> None:
        self._held: dict[int, tuple[socket.socket, str]] = {}  # by inode, with where its process has it
        self._options: dict[int, dict[tuple[int, int], int]] = {}  # by inode

    def notice(self, call: Call) -> None:
        inode = os.stat(call.socket_path).st_ino
        if inode in self._held or call.name == "accept4":
            return
        if call.name == "setsockopt":
            level, option, address = call.arguments[1:4]
            self._options.setdefault(inode, {})[level & 0xFFFF, option & 0xFFFF] = call.read_int(address)
            if len(self._options) > _MOST_UNBOUND:  # Most are clients', which never bind.
                del self._options[next(iter(self._options))]
            return
        self.sweep()  # The port may be one that the program has just given up.
        ours = socket.socket(tcp_family(call) or socket.AF_INET)
        ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # As gRPC has it.
        for (level, option), value in self._options.pop(inode, {}).items():
            with contextlib.suppress(OSError):  # The program was refused it too.
                ours.setsockopt(level, option, value)
        call.replace_socket(ours)
        self._held[os.fstat(ours.fileno()).st_ino] = ours, call.socket_path

    def get(self, call: Call) -> socket.socket:
        if not (held := self._held.get(os.stat(call.socket_path).st_ino)):
            raise PermissionError(errno.EPERM, "its socket was made outside the run")
        return socket.socket(fileno=os.dup(held[0].fileno()))

    def sweep(self) -> bool:
        for inode, (sock, path) in list(self._held.items()):
            if not _is_connected(sock) and (holder := _holder(inode, path)):
                self._held[inode] = sock, holder
            else:
                self._held.pop(inode)[0].close()
        return bool(self._held)


def _is_connected(sock: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(sock.getpeername())
    return False


def _holder(inode: int, last_seen: str) -> str | None:
    with contextlib.suppress(OSError):
        if os.stat(last_seen).st_ino == inode:
            return last_seen
    for process in psutil.Process().children(recursive=True):
        for fd, found in sockets.of_process(process.pid).items():
            if found == inode:
                return f"/proc/{process.pid}/fd/{fd}"
    return None


def _copy(pid: int, fd: int) -> int:
    handle = os.pidfd_open(pid)
    copy: int = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_GETFD, handle, fd, 0)
    code = ctypes.get_errno()
    os.close(handle)
    if copy < 0:
        raise OSError(code, os.strerror(code))
    return copy
