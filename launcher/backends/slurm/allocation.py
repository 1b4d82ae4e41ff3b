"""What a running job has on each of its nodes."""

import contextlib
import re
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from launcher.backends.slurm.commands import SlurmJob, ask, hostnames, srun
from launcher.errors import LaunchError

_REFUSES_S = 15
HETEROGENEOUS = (
    "a heterogeneous job, which launch does not support. Ask for one set of nodes, without `:` or `hetjob`"
)


class Node(NamedTuple):
    """The job's share of one node."""

    cpus: int
    memory: int  # in bytes
    gres: str  # its generic resources, such as `gpu:a100:2,nic:1`
    address: str = ""

    @property
    def gpus(self) -> int:
        return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^,:]+:)?(\d+)(?=,|$)", self.gres)))

    def step_options(self, as_total: bool = False) -> list[str]:
        """srun's options for a step on this node alone that takes all of its generic resources."""
        held = list(filter(None, self.gres.split(",")))
        gpus = [each.removeprefix("gpu:") for each in held if as_total and each.startswith("gpu:")]
        others = [each for each in held if not (as_total and each.startswith("gpu:"))]
        options = [f"--gpus={','.join(gpus)}"] * bool(gpus) + [f"--gres={','.join(others)}"] * bool(others)
        return options or ["--gres=none"]  # Or the step would ask for those of the whole job.


def needs_gpus_as_total(job: SlurmJob, nodes: Mapping[str, Node]) -> bool:
    """Whether steps need `--gpus` in place of `--gres`. If nodes differ in GPUs, a step is tried.

    22.05 refuses `--gres=gpu:3` at once if another node has fewer, and takes `--gpus=3`. 24.11 takes the
    former, and can leave a step with the latter waiting for ever.
    """
    kinds = {node.gres: name for name, node in nodes.items()}
    for name in (name for name in kinds.values() if len(kinds) > 1 and nodes[name].gpus):
        trial = srun(job, [name], nodes[name].step_options(), ["true"])
        with contextlib.suppress(subprocess.TimeoutExpired):
            done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=_REFUSES_S)
            if b"Invalid generic resource" in done.stderr:
                return True
    return False


def nodes_of(job: SlurmJob) -> dict[str, Node]:
    groups = node_groups(job.id, ask("scontrol", "--details", "show", "job", job.id, clusters=job.cluster))
    nodes = {name: node for names, node in groups for name in hostnames(names)}
    which = ["--all", "--Node", f"--nodes={','.join(nodes)}"]
    listed = ask("sinfo", *which, "--noheader", "--format=%N %o", clusters=job.cluster)
    addresses = dict(line.split() for line in listed.splitlines())
    return {name: node._replace(address=addresses.get(name, name)) for name, node in nodes.items()}


def node_groups(job: str, shown: str) -> list[tuple[str, Node]]:
    """Parses `scontrol show job`. For an array's last element, Slurm also shows its siblings."""
    record = next(
        (each for each in re.split(r"^JobId=", shown, flags=re.M) if each.startswith(f"{job} ")), ""
    )
    if re.match(r"\d+ HetJobId=", record):
        raise LaunchError(f"Slurm job {job} is {HETEROGENEOUS}")
    groups = re.findall(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+).*?(?: GRES=(.*))?$", record, re.M)
    if not (groups and re.search(r"^ +JobState=(RUNNING|CONFIGURING)", record, re.M)):
        raise LaunchError(f"Slurm job {job} is not running; unset SLURM_JOB_ID to ask for a new one")
    return [(names, Node(_count(cpus), int(mb) << 20, _as_option(gres))) for names, cpus, mb, gres in groups]


def _count(ids: str) -> int:
    """The number of ids in a list such as `0,6-7`."""
    ranges = (each.split("-") for each in ids.split(","))
    return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)


def _as_option(gres: str) -> str:
    """Turns scontrol's `gpu:a100:2(IDX:0,2),nic(CNT:1)` into a value for `--gres`."""
    counted = re.sub(r"(?::\d+\w?)?\(CNT:(\w+)\)", r":\1", gres.strip())
    held = [each for each in re.sub(r"\([^)]*\)", "", counted).split(",") if each and not each.endswith(":0")]
    return ",".join(held)
