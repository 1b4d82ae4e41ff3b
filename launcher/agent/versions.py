"""What is installed, found without importing it."""

import contextlib
import importlib.metadata

_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tf-nightly")


def tensorflow() -> str | None:
    for name in _TENSORFLOWS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None
