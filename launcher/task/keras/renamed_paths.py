"""Following a script's files when it starts again under other names, as in a folder named after the time.

A snapshot has the texts that callbacks can reach and that are part of a written file's path. Where the
restarted script has another text in the same variable, the file's path changes in the same way.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping

_SHORTEST = 6  # A shorter text could be part of a path by chance.
_CWD = b""


def absolute(path: bytes) -> bytes:
    return path if b"://" in path else os.path.abspath(path)


def between_fields(template: bytes) -> list[bytes]:
    """The texts around a template's fields, such as `{epoch:02d}`."""
    return re.split(rb"\{.*?\}", template)


def parts_of(paths: Collection[bytes], texts: Mapping[str, str]) -> dict[bytes, bytes]:
    """The texts that these paths have in them. One that a path begins with is made absolute."""
    found, lines = {}, b"\n" + b"\n".join(paths)
    for name, text in _pieces(texts):
        if b"\n" + absolute(text) in lines:
            found[name] = absolute(text)
        elif b"/" not in text and text in lines:
            found[name] = text
    return found


class Renaming:
    def __init__(self, before: Mapping[bytes, bytes], texts: Mapping[str, str]) -> None:
        """`before` is from `parts_of`, in an earlier start of the script."""
        pairs = [(before[name], text) for name, text in _pieces(texts) if name in before]
        pairs.sort(key=lambda pair: -len(pair[0]))
        self._prefixes = [(old, absolute(new)) for old, new in pairs if b"/" in old]
        self._others = [(old, new) for old, new in pairs if b"/" not in old]

    def __call__(self, path: bytes) -> bytes:
        old, new = next((pair for pair in self._prefixes if path.startswith(pair[0])), (b"", b""))
        rest = path.removeprefix(old)
        for each in self._others:
            rest = rest.replace(*each)
        return new + rest


def _pieces(texts: Mapping[str, str]) -> Iterator[tuple[bytes, bytes]]:
    """The working folder, and the long enough pieces of each text."""
    yield _CWD, b"."
    for name, text in texts.items():
        with contextlib.suppress(UnicodeError):
            for at, piece in enumerate(between_fields(os.fsencode(text))):
                if len(os.fsdecode(piece)) >= _SHORTEST:
                    yield os.fsencode(f"{name} {at}"), piece
