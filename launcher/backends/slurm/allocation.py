"""What a running job has on each of its nodes."""

import re
from typing import NamedTuple

from launcher.backends.slurm.commands import ask
from launcher.errors import LaunchError

HETEROGENEOUS = (
    "a heterogeneous job, which launch does not support. Ask for one set of nodes, without `:` or `hetjob`"
)


class Node(NamedTuple):
    address: str
    gres: str  # as srun takes it


def nodes_of(job: str) -> dict[str, Node]:
    groups = node_groups(job, ask("scontrol", "--details", "show", "job", job))
    gres = {
        name: has for names, has in groups for name in ask("scontrol", "show", "hostnames", names).split()
    }
    listed = ask("sinfo", "--all", "--noheader", "--Node", f"--nodes={','.join(gres)}", "--format=%N %o")
    addresses = dict(line.split() for line in listed.splitlines())
    return {name: Node(addresses.get(name, name), has) for name, has in gres.items()}


def node_groups(job: str, shown: str) -> list[tuple[str, str]]:
    """An array's last element has the array's own id, so Slurm shows its siblings with it."""
    record = next(
        (each for each in re.split(r"^JobId=", shown, flags=re.M) if each.startswith(f"{job} ")), ""
    )
    if re.match(r"\d+ HetJobId=", record):
        raise LaunchError(f"Slurm job {job} is {HETEROGENEOUS}")
    groups = re.findall(r"^ +Nodes=(\S+) CPU_IDs=.*?(?: GRES=(.*))?$", record, re.M)
    if not (groups and re.search(r"^ +JobState=(RUNNING|CONFIGURING)", record, re.M)):
        raise LaunchError(f"Slurm job {job} is not running; unset SLURM_JOB_ID to ask for a new one")
    return [(names, _as_option(gres)) for names, gres in groups]


def _as_option(gres: str) -> str:
    """Of `gpu:a100:2(IDX:0,2),nic(CNT:1)`."""
    counted = re.sub(r"(?::\d+\w?)?\(CNT:(\w+)\)", r":\1", gres.strip())
    held = [each for each in re.sub(r"\([^)]*\)", "", counted).split(",") if each and not each.endswith(":0")]
    return ",".join(held)
