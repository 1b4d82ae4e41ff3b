"""Running Slurm's own commands, on the cluster that has our job."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from launcher.errors import LaunchError

# A user's defaults for these would send a question to another cluster, or filter its answer.
_STEERS_A_QUESTION = re.compile(r"SLURM_CLUSTERS|S(QUEUE|INFO|CONTROL)_\w+")
# srun takes these as options. They describe the job's tasks, and would cut down the one that stands for them.
_SHAPES_A_STEP = re.compile(
    r"S(LURM|RUN)_(CPUS_PER_|[GT]RES|GPUS(?!_ON_NODE)|GPU_BIND|MEM_PER_GPU|NTASKS|NPROCS|DIST|CPU_BIND|HINT"
    r"|THREADS_PER_CORE|EXACT|EXCLUSIVE|LABELIO|STD(IN|OUT|ERR)MODE|CLUSTERS)\w*"
)
_OF_ITS_TASKS = re.compile(r"SLURM_(CPUS_PER_TASK|GPUS(_PER_\w+)?)")  # Scripts read these.
# These would tell each task that it is the only one.
_OF_OUR_STEP = ("STEP_NUM_TASKS", "STEP_NUM_NODES", "STEP_NODELIST", "STEP_TASKS_PER_NODE", "GTIDS")


class SlurmJob(NamedTuple):
    """A job's id and its cluster. Each cluster numbers its own jobs, so an id alone is ambiguous."""

    id: str
    cluster: str = ""  # Empty for this machine's own, since naming one needs Slurm's database.

    @classmethod
    def on(cls, cluster: str, job_id: str) -> "SlurmJob":
        own = cluster and re.search(r"^ClusterName\s*= (\S+)", ask("scontrol", "show", "config"), re.M)
        return cls(job_id, "" if own and own[1] == cluster else cluster)

    def __str__(self) -> str:
        return f"Slurm job {self.id}{f' on {self.cluster}' if self.cluster else ''}"


def missing(program: str) -> LaunchError:
    return LaunchError(f"`backend: slurm` needs {program}; run launch on the cluster's login node")


def ask(program: str, *arguments: str, clusters: str = "") -> str:
    command = [program, *_naming(clusters), *arguments]
    env = {name: value for name, value in os.environ.items() if not _STEERS_A_QUESTION.fullmatch(name)}
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", stdin=subprocess.DEVNULL, env=env
        )
    except FileNotFoundError:
        raise missing(program) from None
    if done.returncode:
        raise LaunchError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return re.sub(r"^CLUSTER: .*\n?", "", done.stdout, flags=re.M).strip()


def hostnames(nodelist: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", nodelist).split()


def srun(job: SlurmJob, nodes: Sequence[str], options: Sequence[str], command: Sequence[str]) -> list[str]:
    """A step that runs the command once on each node, beside whatever else the job runs there."""
    where = [*_naming(job.cluster), f"--jobid={job.id}", f"--nodelist={','.join(nodes)}"]
    where += [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"]
    how = ["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--job-name=launch", "--quiet"]
    hidden = [name for name in os.environ if _SHAPES_A_STEP.fullmatch(name)]
    inside = [f"-uSLURM_{name}" for name in _OF_OUR_STEP]
    inside += [f"{name}={os.environ[name]}" for name in hidden if _OF_ITS_TASKS.fullmatch(name)]
    outside = [f"-u{name}" for name in hidden]
    return ["env", *outside, "srun", *where, *how, *options, "env", *inside, *command]


def _naming(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []
