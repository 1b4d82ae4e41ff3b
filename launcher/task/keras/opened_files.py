"""Seeing which files a script's callbacks open."""

import builtins
import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

OnOpen = Callable[[bytes, str], None]  # takes an absolute path and the mode


@contextlib.contextmanager
def watching(on_open: OnOpen) -> Iterator[None]:
    """Wraps `open` for a while. An audit hook would also run inside `task/threads.py`."""
    before = {module: module.open for module in (builtins, io)}
    for module, own in before.items():
        vars(module)["open"] = functools.partial(_open, on_open, own)
    try:
        yield
    finally:
        for module, own in before.items():
            vars(module)["open"] = own


def _open(on_open: OnOpen, original: Any, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    opened = original(file, mode, *args, **kwargs)
    if isinstance(file, str | bytes | os.PathLike) and os.path.isfile(file):
        on_open(os.path.abspath(os.fsencode(file)), mode)
    return opened
