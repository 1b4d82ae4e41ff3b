"""Finding the user's own line in a stack."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterable
from pathlib import Path

from launcher.text import encodable

_LIBRARY_FOLDERS = (f"{Path(__file__).parents[2]}/", f"{sysconfig.get_path('stdlib')}/", "<")


def here(frame: types.FrameType | None = None) -> str:
    """`file:line`, or nothing if the stack is all libraries."""
    frame = frame or sys._getframe(1)
    while frame and not _name_if_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{_name_if_users(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def innermost(frames: Iterable[tuple[str, int]]) -> str:
    """Of a stack that begins with its innermost frame."""
    return next((f"{name}:{line}" for path, line in frames if (name := _name_if_users(path))), "")


@functools.cache
def _name_if_users(path: str) -> str:
    is_installed = "site-packages/" in path or "dist-packages/" in path
    if is_installed or path.startswith(_LIBRARY_FOLDERS) or "__autograph_generated" in path:
        return ""
    folder = f"{os.path.dirname(os.path.abspath(sys.argv[0]))}/"
    return encodable(path.removeprefix(folder))
