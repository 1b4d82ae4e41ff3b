"""Files as messages, for hosts that do not share a disk."""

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


def pieces(path: Path, name: str, is_output: bool = False) -> Iterator[File]:
    is_executable = os.access(path, os.X_OK)
    with path.open("rb") as file:
        offset, data = 0, file.read(_PIECE_BYTES)
        while data or not offset:
            yield File(os.fsencode(name), offset, data, is_executable, is_output)
            offset, data = offset + _PIECE_BYTES, file.read(_PIECE_BYTES)


def write_piece(root: Path, piece: File) -> None:
    name = Path(os.fsdecode(piece.name))
    if name.is_absolute() or ".." in name.parts:
        raise PermissionError(f"{name} lies outside {root}")
    (root / name).parent.mkdir(0o700, parents=True, exist_ok=True)
    with (root / name).open("ab" if piece.offset else "wb") as file:
        file.write(piece.data)
    (root / name).chmod(0o700 if piece.executable else 0o600)
