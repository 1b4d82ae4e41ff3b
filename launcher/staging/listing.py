"""What is on a disk, as the entries of a transfer. Nothing here holds a whole tree in memory."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.records.protocol import Entry


class Item(NamedTuple):
    """An entry, and the path from which its sender reads it."""

    path: str
    entry: Entry


def below(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yields the name and status of each file, link and empty folder below a folder. It follows no link."""
    is_empty = True
    try:
        children = os.scandir(folder)
    except FileNotFoundError:
        return
    with children:
        for child in children:
            is_empty, status = False, child.stat(follow_symlinks=False)
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield prefix + child.name, status
            elif stat.S_ISDIR(status.st_mode) and child.name != "__pycache__":
                yield from below(child.path, f"{prefix}{child.name}/")
    if is_empty and prefix:
        yield prefix[:-1], os.lstat(folder)


def item(path: str, name: str, status: os.stat_result) -> Item:
    """The item for a file, link or folder. `path` is absolute, and for a link it ends with `name`."""
    entry = Entry(os.fsencode(name))
    if stat.S_ISLNK(status.st_mode):
        root, target = Path(path.removesuffix(name)), Path(os.readlink(path))
        # An absolute link into the same tree is made relative, so that it works in the copy.
        is_inner = target.is_relative_to(root)
        entry.link = os.fsencode(os.path.relpath(target, os.path.dirname(path)) if is_inner else target)
    elif stat.S_ISREG(status.st_mode):
        # The kernel alone sets the ctime, so no edit can keep a file's key.
        version = f"{stamp(status)} {status.st_ino}"
        entry.key = f"{_digest(path)}-{_digest(version)}"
        entry.size, entry.modified_ns = status.st_size, status.st_mtime_ns
        entry.executable = bool(status.st_mode & 0o111)
    return Item(path, entry)


def stamp(status: os.stat_result) -> str:
    """A value that changes with the file. The clock may be coarse, but what we send has an older mtime."""
    is_folder = stat.S_ISDIR(status.st_mode)
    return "folder" if is_folder else f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=12).hexdigest()
