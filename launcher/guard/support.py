"""Whether this system can have a guard."""

import contextlib
import errno
import os
import platform
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.guard import seccomp, sockets
from launcher.records.protocol import Connection

CURE = "Add `expose: true` to the spec if you trust everybody on this network"


def obstacle() -> str | None:
    """Why there can be no guard, in words that follow "cannot close its ports:". None if there can."""
    if sys.platform != "linux":
        return "that needs Linux"
    if not seccomp.is_known_machine():
        return f"that needs an x86-64 or 64-bit Arm processor, not {platform.machine()}"
    with contextlib.suppress(OSError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > (1 if os.geteuid() else 2):
            return "kernel.yama.ptrace_scope keeps a process from looking after its children"
    with ThreadPoolExecutor(1) as once:  # A filter stays with its thread for good.
        return once.submit(_try_filter).result() or _try_lookup()


def _try_filter() -> str | None:
    too_old = f"that needs Linux 5.14, and this is {platform.release()}"
    try:
        notifications = seccomp.install([seccomp.Trap("accept4")])
    except OSError as error:
        if error.errno == errno.EBUSY:
            return "another program, such as an outer run or a sandbox, already answers for its system calls"
        return too_old if error.errno == errno.EINVAL else f"seccomp is refused ({error.strerror})"
    try:
        return None if seccomp.can_return_sockets(notifications) else too_old
    finally:
        os.close(notifications)


def _try_lookup() -> str | None:
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
            with socket.create_connection(address) as client:
                if sockets.owner(Connection(*client.getsockname(), *address)) == os.geteuid():
                    return None
    except OSError as error:
        return f"the kernel does not tell who owns a connection ({error.strerror})"
    return "the kernel does not tell who owns a connection; load its module tcp_diag"
