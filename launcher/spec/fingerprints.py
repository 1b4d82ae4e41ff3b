"""Telling whether two runs had the same redacted value, without a way to guess it.

A fingerprint is an HMAC under a key that stays in the user's home, and so is not shared with a run.
"""

import contextlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_KEY_BYTES = 32


def of(values: Mapping[str, Any]) -> dict[str, str]:
    """Each value's fingerprint, as `KEY_ID:DIGEST`. There are none if no key can be stored."""
    if not (values and (key := _key())):
        return {}
    return {name: f"{_digest(key, None)}:{_digest(key, value)}" for name, value in values.items()}


def differ(one: str | None, other: str | None) -> bool:
    """Whether the values surely differ. Fingerprints made with different keys cannot be compared."""
    return bool(one and other and one != other and one.partition(":")[0] == other.partition(":")[0])


def _digest(key: bytes, value: Any) -> str:
    return hmac.new(key, ascii(value).encode(), "sha256").hexdigest()[:12]


def _key() -> bytes | None:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    path = state / "tf-launch" / "fingerprint-key"
    with contextlib.suppress(OSError):
        if state.is_absolute() and not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(secrets.token_bytes(_KEY_BYTES))
                with contextlib.suppress(FileExistsError):  # Of runs that start together, the first wins.
                    os.link(draft.name, path)
        if len(key := path.read_bytes()) == _KEY_BYTES:
            return key
    return None
