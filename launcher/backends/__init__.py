"""Getting hosts, and starting an agent on each. `base.py` has the contract."""

from launcher.backends.base import Backend, Waiter
from launcher.backends.local import LocalBackend
from launcher.backends.slurm import SlurmBackend, enclosing
from launcher.backends.slurm.enclosing import batch_job, is_requeued
from launcher.backends.slurm.ranks import on_rank_zero_alone
from launcher.backends.ssh import SshBackend
from launcher.spec import Spec

__all__ = [
    "Backend",
    "Waiter",
    "batch_job",
    "for_spec",
    "implied_keys",
    "is_requeued",
    "on_rank_zero_alone",
    "warnings",
]


def for_spec(spec: Spec) -> Backend:
    if spec.backend == "kubernetes":
        from launcher.backends.kubernetes import KubernetesBackend

        return KubernetesBackend(spec)
    if spec.backend == "slurm":
        return SlurmBackend(spec)
    return SshBackend(spec) if spec.backend == "ssh" else LocalBackend(spec)


def implied_keys() -> str:
    """More lines for the spec of `launch -n N`. Naming `local` would forbid hosts that `--set` lists."""
    return "\nbackend: slurm" if enclosing.has_more_for_us() else ""


def warnings(spec: Spec) -> list[str]:
    """Warns of a spec that leaves most of a Slurm job idle."""
    nodes = enclosing.number("JOB_NUM_NODES")
    if spec.backend != "local" or nodes < 2 or enclosing.number("STEP_NUM_TASKS") == 1:
        return []
    return [f"warning: every task runs on this machine; to use the job's {nodes} nodes, add `backend: slurm`"]
