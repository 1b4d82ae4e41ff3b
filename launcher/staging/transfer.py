"""Files as messages, for hosts that do not share a disk."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from launcher.protocol import File

MOST_BYTES = 100_000_000  # in each direction, for each host
_PIECE_BYTES = 1 << 18


def fingerprint(path: str) -> str:
    """The same on two hosts only if the path leads to the very same file or folder."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return (
        f"{status.st_ino}"
        if os.path.isdir(path)
        else f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
    )


def entries(folder: Path) -> Iterator[Path]:
    """The files, links and empty folders below it."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for path in (Path(parent, name) for name in [*sorted(files), *folders]):
            if path.is_symlink() or path.is_file() or (path.is_dir() and not os.listdir(path)):
                yield path


def pieces(path: Path, name: Path, is_output: bool = False) -> Iterator[File]:
    piece = functools.partial(File, os.fsencode(name), is_output=is_output)
    if path.is_symlink():
        root, target = path.parents[len(name.parts) - 1], path.readlink()
        # One that leads into the same tree must still do so where that tree goes.
        yield piece(
            link=os.fsencode(os.path.relpath(target, path.parent) if target.is_relative_to(root) else target)
        )
    elif path.is_dir():
        yield piece(is_folder=True)
    else:
        is_executable, modified_ns = os.access(path, os.X_OK), path.stat().st_mtime_ns
        with path.open("rb") as file:
            offset, data = 0, file.read(_PIECE_BYTES)
            while data or not offset:
                yield piece(offset, data, is_executable, modified_ns)
                offset, data = offset + _PIECE_BYTES, file.read(_PIECE_BYTES)


def write_piece(root: Path, piece: File) -> None:
    name = Path(os.fsdecode(piece.name))
    if name.is_absolute() or ".." in name.parts:
        raise PermissionError(f"{name} lies outside {root}")
    path = root / name
    for earlier in (root / each for each in [*reversed(name.parents[:-1]), name]):
        if earlier.is_symlink():  # Nothing is written through one.
            earlier.unlink()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if piece.link:
        path.unlink(missing_ok=True)
        path.symlink_to(os.fsdecode(piece.link))
    elif piece.is_folder:
        path.mkdir(0o700, exist_ok=True)
    else:
        with path.open("ab" if piece.offset else "wb") as file:
            file.write(piece.data)
        path.chmod(0o700 if piece.executable else 0o600)
        os.utime(path, ns=(piece.modified_ns, piece.modified_ns))
