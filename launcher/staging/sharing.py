"""Proving that a host shares a folder with us. Inodes and times will not do: cloned hosts agree on them."""

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from launcher.records.protocol import Proof
from launcher.staging import selection

_HASHED_BYTES = 1 << 20  # A larger file is compared by its size and time.


class Challenge:
    """Empty files with new random names, which exist until the host has looked for them.

    No host has asked for such a name before, so no cache of NFS can hold an outdated answer.
    """

    def __init__(self, writable: Sequence[Path]) -> None:
        """A read-only folder's token goes into one of `writable` that is on the same file system."""
        self._writable = writable
        self._tokens: list[Path] = []

    def proof(self, folder: Path) -> Proof:
        with contextlib.suppress(OSError):
            status = folder.stat()
            for place in (folder, *self._writable):
                token = place / f"{selection.TOKEN_PREFIX}{os.urandom(16).hex()}"
                with contextlib.suppress(OSError):
                    if place.stat().st_dev == status.st_dev:
                        token.touch(0o600, exist_ok=False)
                        self._tokens.append(token)
                        return Proof(str(folder), str(token), status.st_ino)
        return Proof(str(folder), digest=_our_digest(folder))

    def withdraw(self) -> None:
        while self._tokens:
            with contextlib.suppress(OSError):
                self._tokens.pop().unlink()


def holds(proof: Proof) -> bool:
    """Checks a proof, on the host. A read-only folder also passes if it holds the same files."""
    folder = Path(proof.folder)
    if not proof.token:
        return bool(proof.digest) and _digest(folder) == proof.digest
    try:
        token, status = os.stat(proof.token), folder.stat()
    except OSError:
        return False
    return Path(proof.token).parent == folder or (status.st_dev, status.st_ino) == (token.st_dev, proof.inode)


def _digest(folder: Path) -> str:
    """A hash of the files that a copy would have. Empty if they are too many, or cannot be read."""
    digest = hashlib.sha256()
    try:
        paths = list(itertools.islice(selection.walk(folder), selection.MOST_FILES + 1))
        if len(paths) > selection.MOST_FILES:
            return ""
        for path in filter(Path.is_file, paths):
            status = path.stat()
            is_small = status.st_size <= _HASHED_BYTES
            content = path.read_bytes() if is_small else str(status.st_mtime_ns).encode()
            digest.update(b"%s\0%d\0%s" % (os.fsencode(path), status.st_size, content))
    except OSError:
        return ""
    return digest.hexdigest()


_our_digest = functools.cache(_digest)  # Once for all hosts.
