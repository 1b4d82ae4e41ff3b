"""How an agent starts on a host."""

from launcher.backends.base import Backend
from launcher.backends.slurm import SlurmBackend
from launcher.backends.ssh import SshBackend
from launcher.spec import Spec

__all__ = ["Backend", "for_spec"]


def for_spec(spec: Spec) -> Backend:
    return {"ssh": SshBackend, "slurm": SlurmBackend}.get(spec.backend, Backend)(spec)
