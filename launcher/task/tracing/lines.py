"""Finding the user's own line in a stack."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterable
from pathlib import Path

from launcher.program import Home
from launcher.text import encodable

_LIBRARY_FOLDERS = (f"{Path(__file__).parents[2]}/", f"{sysconfig.get_path('stdlib')}/", "<")
home = Home("", "\0")  # until a script starts


def here() -> str:
    """This thread's `file:line`, or nothing if the stack is all libraries."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and not _name_if_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{_name_if_users(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def innermost(frames: Iterable[tuple[str, int | None]]) -> str:
    """The user's `file:line` in a stack that begins with its innermost frame."""
    return next((f"{name}:{line or 0}" for path, line in frames if (name := _name_if_users(path))), "")


def is_users(path: str) -> bool:
    return bool(_name_if_users(path))


@functools.cache
def _name_if_users(path: str) -> str:
    is_installed = "site-packages/" in path or "dist-packages/" in path
    is_library = is_installed or path.startswith(_LIBRARY_FOLDERS) or "__autograph_generated" in path
    path = os.path.normpath(path)
    return "" if is_library and not path.startswith(home.own) else encodable(path.removeprefix(home.folder))
