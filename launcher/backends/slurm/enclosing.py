"""The Slurm job and step that the launcher itself runs in, if any."""

import os
import shutil
from typing import NamedTuple

from launcher.backends.slurm.commands import SlurmJob, ask, hostnames

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on, ids mean such things as the shell of salloc.


class Step(NamedTuple):
    tasks: int
    nodes: list[str]


def batch_job() -> str:
    return os.environ.get("SLURM_JOB_ID", "")


def is_requeued() -> bool:
    return bool(batch_job()) and number("RESTART_COUNT") > 0


def job() -> SlurmJob | None:
    return SlurmJob.on(os.environ.get("SLURM_CLUSTER_NAME", ""), batch_job()) if batch_job() else None


def step(of: SlurmJob) -> Step | None:
    """The step that we run in, by squeue: a batch job inherits the variables of the submitting step."""
    if not (0 <= (step_id := number("STEP_ID", -1)) < _FIRST_SPECIAL_STEP):
        return None
    listed = ask("squeue", "--noheader", "--steps", f"--jobs={of.id}", "--format=%i", clusters=of.cluster)
    if not any(each.endswith(f".{step_id}") for each in listed.split()):
        return None
    tasks, nodelist = number("STEP_NUM_TASKS", 1), os.environ.get("SLURM_STEP_NODELIST")
    return Step(tasks, hostnames(nodelist) if nodelist else [])


def has_more_for_us() -> bool:
    """Whether we are in an allocation with nodes or cores that only srun reaches.

    A step of one task is how a batch script gives a command its share, so it keeps to that.
    """
    is_spread = number("JOB_NUM_NODES") > 1 or "SLURMD_NODENAME" not in os.environ
    if not ((is_spread or number("STEP_NUM_TASKS") > 1) and shutil.which("srun") and (ours := job())):
        return False
    return inside.tasks > 1 if (inside := step(ours)) else is_spread


def number(name: str, default: int = 0) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else default
