"""Seccomp's user notifications: a filter that stops a system call, and the answers that let it go on."""

import ctypes
import errno
import fcntl
import os
import platform
import socket
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class _Machine(NamedTuple):
    architecture: int
    seccomp: int
    calls: dict[str, int]


_MACHINES = {
    "x86_64": _Machine(0xC000003E, 317, {"accept4": 288, "bind": 49, "listen": 50, "setsockopt": 54}),
    "aarch64": _Machine(0xC00000B7, 277, {"accept4": 242, "bind": 200, "listen": 201, "setsockopt": 208}),
}
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER = 38, 1, 8
_ALL_THREADS = 1 | 16  # TSYNC, with its errors in errno
_KEEP_SPECULATING = 4  # Before Linux 5.16, any filter would otherwise slow the processor down.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND, _ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
_AT_NUMBER, _AS_RESULT, _CONTINUE = 1, 2, 1
# Offsets in struct seccomp_data. An argument is compared by its low half, as the kernel reads an int.
_NUMBER, _ARCHITECTURE, _CALLER, _ARGUMENTS = 0, 4, 8, 16


class Trap(NamedTuple):
    call: str
    arguments: Mapping[int, int] = {}  # by position, the values that they must have


def is_known_machine() -> bool:
    return platform.machine() in _MACHINES


def install(traps: Sequence[Trap], this_program_only: bool = False) -> int:
    """Stop these calls in this thread and all that it starts. Returns the descriptor that hears of them.

    With `this_program_only`, it is every thread of this process, and none of the programs that it runs.
    """
    machine, libc = _MACHINES[platform.machine()], ctypes.CDLL(None, use_errno=True)
    always = [(_ARCHITECTURE, _IF_EQUAL, machine.architecture, True)]
    if this_program_only:  # Each program has its C library at another address.
        here = ctypes.cast(libc.accept4, ctypes.c_void_p).value or 0
        low, reach = here & 0xFFFFFFFF, 1 << 22
        always += [
            (_CALLER + 4, _IF_EQUAL, here >> 32, True),
            (_CALLER, _IF_AT_LEAST, max(0, low - reach), True),
            (_CALLER, _IF_AT_LEAST, min(0xFFFFFFFF, low + reach), False),
        ]
    program = []
    for trap in traps:
        tests = [(_NUMBER, _IF_EQUAL, machine.calls[trap.call], True), *always]
        tests += [(_ARGUMENTS + 8 * at, _IF_EQUAL, value, True) for at, value in trap.arguments.items()]
        for at, (offset, comparison, value, wanted) in enumerate(tests):
            to_next_trap = 2 * (len(tests) - at) - 1
            jumps = (0, to_next_trap) if wanted else (to_next_trap, 0)
            program += [(_LOAD, 0, 0, offset), (comparison, *jumps, value)]
        program.append((_RETURN, 0, 0, _NOTIFY))
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = _NEW_LISTENER | _KEEP_SPECULATING | _ALL_THREADS * this_program_only
    fd: int = libc.syscall(machine.seccomp, _SET_MODE_FILTER, flags, header)
    if fd < 0 and ctypes.get_errno() == errno.EACCES:  # Without root, setuid programs must be given up first.
        libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        fd = libc.syscall(machine.seccomp, _SET_MODE_FILTER, flags, header)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def can_return_sockets(notifications: int) -> bool:
    """Whether a call can be answered with a descriptor, as in Linux 5.14. Earlier ones refuse the flag."""
    try:
        fcntl.ioctl(notifications, _ADD_FD, struct.pack("QIIII", 0, _AS_RESULT, notifications, 0, 0))
    except OSError as error:
        return error.errno == errno.ENOENT
    return True


class Call:
    """A system call that waits for our answer. Any method raises OSError if its thread has left it."""

    def __init__(self, notifications: int) -> None:
        self._notifications = notifications
        fcntl.ioctl(notifications, _RECEIVE, raw := bytearray(80))
        fields = struct.unpack("QIIiIQ6Q", raw)
        self._id, self.thread, self.arguments = fields[0], fields[1], fields[6:]
        calls = _MACHINES[platform.machine()].calls
        self.name = next(name for name, number in calls.items() if number == fields[3])
        self.fd = self.arguments[0] & 0xFFFFFFFF
        self.socket_path = f"/proc/{self.thread}/fd/{self.fd}"

    @property
    def process(self) -> int:
        return int(self._field("status", b"Tgid"))

    @property
    def open_flags(self) -> int:
        return int(self._field(f"fdinfo/{self.fd}", b"flags"), 8)

    def read_int(self, address: int) -> int:
        with open(f"/proc/{self.thread}/mem", "rb", 0) as memory:
            return int(struct.unpack("i", os.pread(memory.fileno(), 4, address))[0])

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "wb", 0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def proceed(self) -> None:
        fcntl.ioctl(self._notifications, _SEND, struct.pack("QqiI", self._id, 0, 0, _CONTINUE))

    def fail(self, code: int) -> None:
        fcntl.ioctl(self._notifications, _SEND, struct.pack("QqiI", self._id, 0, -code, 0))

    def return_socket(self, sock: socket.socket) -> None:
        self._add(sock, _AS_RESULT, 0, os.O_CLOEXEC)

    def replace_socket(self, sock: socket.socket) -> None:
        """Puts `sock` in place of the call's descriptor, as dup2 would."""
        flags = self.open_flags
        os.set_blocking(sock.fileno(), not flags & os.O_NONBLOCK)
        self._add(sock, _AT_NUMBER, self.fd, flags & os.O_CLOEXEC)

    def _add(self, sock: socket.socket, how: int, number: int, flags: int) -> None:
        request = struct.pack("QIIII", self._id, how, sock.fileno(), number, flags)
        fcntl.ioctl(self._notifications, _ADD_FD, request)

    def _field(self, file: str, name: bytes) -> bytes:
        return Path(f"/proc/{self.thread}/{file}").read_bytes().split(b"\n" + name + b":")[1].split()[0]
