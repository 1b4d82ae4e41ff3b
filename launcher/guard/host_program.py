"""Guarding the port that TensorFlow opens in a program around `launcher.cluster()`.

That program is not ours, so only this one port is guarded. Its guard is the cluster's agent, since
a thread here would wait for the GIL, which TensorFlow holds as it connects. Once the agent has ended, the
port admits nobody.
"""

import contextlib
import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterator

from launcher.errors import LaunchError
from launcher.guard import loopback, seccomp, sockets
from launcher.guard.gate import GRPC_ACCEPT
from launcher.ports import any_interface

_REUSE_PORT = "TF_GRPC_REUSE_PORT"
_SO_ATTACH_REUSEPORT_CBPF = 51
_PR_SET_PTRACER = 0x59616D61


@contextlib.contextmanager
def guarded(to_agent: socket.socket, agent: int) -> Iterator[int]:
    """Gives a port for TensorFlow to open in the block. Until it is guarded, a decoy takes its calls."""
    before = os.environ.get(_REUSE_PORT)
    with _decoy() as decoy:
        port = decoy.getsockname()[1]
        os.environ[_REUSE_PORT] = "true"
        try:
            yield port
        finally:
            del os.environ[_REUSE_PORT]
            os.environ.update({} if before is None else {_REUSE_PORT: before})
            opened = {each.inode for each in sockets.listeners() if each.port == port}
            own = sockets.of_process("self")
            # Earlier gRPC opens several listeners on a shared port, and a process can have only one guard.
            if listeners := [fd for fd, inode in own.items() if inode in opened and fd != decoy.fileno()]:
                _hand_over(listeners, to_agent, agent)


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Without a guard, ties the ports opened in the block to loopback. Earlier ones are left alone."""
    others = set(sockets.of_process("self").values())
    yield
    if sys.platform == "linux":
        loopback.lock(spared=others)


def _hand_over(listeners: list[int], to_agent: socket.socket, agent: int) -> None:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, agent, 0, 0, 0)  # It writes each caller's address for us.
        traps = [GRPC_ACCEPT._replace(arguments={0: fd, **GRPC_ACCEPT.arguments}) for fd in listeners]
        notifications = seccomp.install(traps, this_program_only=True)
    except OSError as error:
        for fd in listeners:
            with loopback.as_socket(os.dup(fd)) as sock:
                sock.shutdown(socket.SHUT_RDWR)
        raise LaunchError(
            f"the port that TensorFlow opened in this program cannot be guarded ({error.strerror}), so it "
            "was closed. Connect to one cluster at a time"
        ) from None
    socket.send_fds(to_agent, [b"."], [notifications, *listeners])
    os.close(notifications)


def _decoy() -> socket.socket:
    """The first listener on a shared port, with a rule that gives it every connection."""
    decoy = any_interface()
    decoy.bind(("", 0))  # Before the port is shared, so that it is nobody else's.
    decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    decoy.listen()
    first = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    decoy.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(first))
    )
    return decoy
