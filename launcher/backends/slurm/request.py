"""A spec to the options of salloc. Pure."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from launcher import plan
from launcher.spec import Job, Spec
from launcher.spec.address import LOCALHOST

_MEMORY_BY_DEFAULT = 1 << 30  # for a task with no `memory` beside one that has it


def options(spec: Spec, counts_memory: bool = True) -> list[str]:
    wanted = spec.slurm
    named = {
        "nodes": wanted.nodes,
        "partition": wanted.partition,
        "time": wanted.time,
        "account": wanted.account,
    }
    named |= _implied(spec, counts_memory)
    flags = [f"--{name}={value}" for name, value in named.items() if value is not None]
    return ["--job-name=launch", *flags, *wanted.flags]


def clusters(flags: Sequence[str], env: Mapping[str, str]) -> str:
    """The clusters that salloc may choose from. Empty for this machine's own."""
    found = env.get("SLURM_CLUSTERS") or env.get("SALLOC_CLUSTERS") or ""
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if named := re.fullmatch(r"-M(.*)|--clusters?(?:=(.*))?", flag):
            found = named[1] or named[2] or following
    return found


def _implied(spec: Spec, counts_memory: bool) -> dict[str, int | str]:
    """The options that the fullest node needs. A resource that `flags` names is left to `flags`."""
    nodes: dict[str, list[Job]] = defaultdict(list)
    for task in plan.tasks(spec, [f"node-{number}" for number in range(spec.slurm.nodes)]):
        if task.job and task.machine != LOCALHOST:
            nodes[task.machine].append(spec.cluster[task.job])

    def need(flag: str, amount: Callable[[Job], int | None], default: int) -> int:
        is_settled = any(re.match(f"-N|--nodes|{flag}", each) for each in spec.slurm.flags)
        if is_settled or not any(amount(job) for jobs in nodes.values() for job in jobs):
            return 0
        return max(sum(amount(job) or default for job in jobs) for jobs in nodes.values())

    implied: dict[str, int | str] = {}
    if cpus := need("-[cn]|--(cpus|ntasks|mincpus|exclusive)", lambda job: job.threads, 1):
        implied["cpus-per-task"] = cpus
    if counts_memory and (memory := need("--mem(=|$|-per)", lambda job: job.memory, _MEMORY_BY_DEFAULT)):
        implied["mem"] = f"{math.ceil(memory / (1 << 20))}M"
    if gpus := need("-G|--(gpus|gres(=|$)|tres)", lambda job: job.gpus, 0):
        implied["gres"] = f"gpu:{gpus}"
    return implied
