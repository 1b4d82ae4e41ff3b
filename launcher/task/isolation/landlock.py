"""Forbidding this process and its children to change any file outside some folders. It needs no rights."""

import contextlib
import ctypes
import os
import platform
import struct
from pathlib import Path

from launcher.task.isolation.libc import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_LEAST_VERSION = 3  # the first that forbids truncating
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_EVERY_CHANGE = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_LOAD, _IF_EQUAL, _RETURN, _ALLOW, _SKIP = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
# Landlock does not cover modes, owners, times and attributes. These calls set them; each CPU has an id.
_NEWER_CALLS = (452, 463, 466)
_METADATA_CALLS = {
    "x86_64": (0xC000003E, (*range(90, 95), 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280)),
    "aarch64": (0xC00000B7, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88)),
}


def lack() -> str:
    """Why Landlock cannot be used on this system, or nothing if it can."""
    if platform.machine() not in _METADATA_CALLS:
        return f"Landlock is not supported on {platform.machine()}"
    try:
        version = call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return "Landlock is not there"
    return "" if version >= _LEAST_VERSION else "this kernel's Landlock is too old"


def allow_writes_only_in(folders: list[Path]) -> None:
    allowed = dict.fromkeys(folders, _EVERY_CHANGE) | {Path("/proc"): _WRITE_FILE | _TRUNCATE}
    for each in Path("/dev").iterdir():
        if each.name != "shm" and not each.is_symlink() and (each.is_char_device() or each.is_dir()):
            allowed[each] = _WRITE_FILE
    with contextlib.suppress(OSError):  # multiprocessing needs this folder, but a user may keep files in it.
        if all(
            each.name.startswith("sem.") for each in Path("/dev/shm").iterdir() if os.access(each, os.W_OK)
        ):
            allowed[Path("/dev/shm")] = _EVERY_CHANGE
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", _EVERY_CHANGE), 8, 0)
    for path, changes in allowed.items():
        fd = os.open(path, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", changes, fd), 0)
        os.close(fd)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    _skip_metadata_calls()


def _skip_metadata_calls() -> None:
    """Makes chmod and the like succeed and do nothing, since a filter cannot tell their files apart."""
    cpu, older = _METADATA_CALLS[platform.machine()]
    calls = (*older, *_NEWER_CALLS)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 0, len(calls) + 1, cpu), (_LOAD, 0, 0, 0)]
    program += [(_IF_EQUAL, len(calls) - at, 0, number) for at, number in enumerate(calls)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _SKIP)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
