"""How an agent starts on a host."""

from launcher.backends.local import Backend
from launcher.spec import Spec

__all__ = ["Backend", "for_spec"]


def for_spec(spec: Spec) -> Backend:
    return Backend(spec)
