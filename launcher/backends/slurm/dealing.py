"""Which node of an allocation each counted task gets. Pure."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from launcher.backends.slurm.allocation import Node
from launcher.errors import InputError
from launcher.spec import Job, Spec
from launcher.spec.model import BACKGROUND_JOBS
from launcher.text import listing, plural


@dataclass
class _Load:
    """What the tasks so far take of a node."""

    node: Node
    tasks: int = 0
    gpus: int = 0
    gpu_users: int = 0  # Tasks that name no number of GPUs share those of their node.
    threads: int = 0
    memory: int = 0

    def add(self, job: Job, shares_gpus: bool) -> None:
        self.tasks += 1
        self.gpus += job.gpus or 0
        self.gpu_users += shares_gpus
        self.threads += job.threads or 1
        self.memory += job.memory or 0


_Preference = Callable[[_Load, Job, bool], tuple[float, ...]]  # The node with the least is taken.


def deal(spec: Spec, nodes: Mapping[str, Node]) -> list[str]:
    """A node for each counted task, in the spec's order. Raises InputError if the GPUs don't suffice."""
    counted = [
        name for name, job in spec.cluster.items() if isinstance(job.tasks, int) for _ in job.addresses
    ]
    are_alike = len({(node.cpus, node.gpus, node.memory) for node in nodes.values()}) == 1
    in_turn = list(itertools.islice(itertools.cycle(nodes), len(counted)))
    if are_alike and _fits(spec, nodes, counted, in_turn):  # Our own request is made to fit this.
        return in_turn
    for preference in (_emptiest, _tightest):
        dealt = _greedily(spec, nodes, counted, preference)
        if _fits(spec, nodes, counted, dealt):
            return dealt
    asked = [
        f"{plural(job.gpus, 'GPU')} for each of {name}'s {plural(len(job.addresses), 'task')}"
        for name, job in spec.cluster.items()
        if job.gpus
    ]
    raise InputError(
        f"the tasks do not fit the allocation. They ask for {listing(asked)}, and it has "
        f"{listing([f'{node.gpus} on {name}' for name, node in nodes.items()])}. A task's GPUs must be on "
        "one node. Lower `gpus`, or ask Slurm for enough on each node, with --gpus-per-node."
    )


def _listed_loads(spec: Spec, nodes: Mapping[str, Node]) -> dict[str, _Load]:
    """Each node's load from the tasks whose hosts the spec lists."""
    loads = {name: _Load(node) for name, node in nodes.items()}
    for name, job in spec.cluster.items():
        for address in () if isinstance(job.tasks, int) else job.addresses:
            if address.host in loads:
                loads[address.host].add(job, _shares_gpus(spec, nodes, name))
    return loads


def _fits(spec: Spec, nodes: Mapping[str, Node], counted: Sequence[str], dealt: Sequence[str]) -> bool:
    """Whether each node has the GPUs for its tasks. If Slurm counts none, each host checks its own."""
    loads = _listed_loads(spec, nodes)
    for name, node in zip(counted, dealt, strict=True):
        loads[node].add(spec.cluster[name], False)
    has_gpus = any(node.gpus for node in nodes.values())
    return not has_gpus or all(load.gpus <= load.node.gpus for load in loads.values())


def _greedily(
    spec: Spec, nodes: Mapping[str, Node], counted: Sequence[str], prefer: _Preference
) -> list[str]:
    """Assigns each task the node that `prefer` ranks first, beginning with the largest tasks."""
    loads, dealt = _listed_loads(spec, nodes), [""] * len(counted)
    jobs, sharing = spec.cluster, {name: _shares_gpus(spec, nodes, name) for name in spec.cluster}
    sizes = {name: (job.gpus or 0, sharing[name], job.threads or 1) for name, job in jobs.items()}
    for at, name in sorted(enumerate(counted), key=lambda each: sizes[each[1]], reverse=True):
        _, _, dealt[at] = min(
            (prefer(load, jobs[name], sharing[name]), order, node)
            for order, (node, load) in enumerate(loads.items())
        )
        loads[dealt[at]].add(jobs[name], sharing[name])
    return dealt


def _emptiest(load: _Load, job: Job, shares_gpus: bool) -> tuple[float, ...]:
    """Prefers a node with room, then an idle one, then the one that gives the task the largest share."""
    node, threads = load.node, load.threads + (job.threads or 1)
    gpus = load.gpus + job.gpus if job.gpus else (load.gpu_users + 1) * shares_gpus
    return (
        gpus > node.gpus,
        bool(job.memory) and load.memory + (job.memory or 0) > node.memory,
        bool(job.threads) and threads > node.cpus,
        bool(gpus) and not node.gpus,
        load.tasks > 0,
        gpus / max(1, node.gpus),
        threads / node.cpus,
        load.tasks,
    )


def _tightest(load: _Load, job: Job, shares_gpus: bool) -> tuple[float, ...]:
    """Prefers the best fit of GPUs. An even spread of tasks of several sizes can leave one no room."""
    spare = load.node.gpus - load.gpus - job.gpus if job.gpus else 0
    return (spare if spare >= 0 else math.inf, *_emptiest(load, job, shares_gpus))


def _shares_gpus(spec: Spec, nodes: Mapping[str, Node], name: str) -> bool:
    """Whether a job's tasks share their nodes' GPUs. Once any job asks for GPUs, the others get none."""
    is_open = spec.cluster[name].gpus is None and name not in BACKGROUND_JOBS
    has_gpus = any(node.gpus for node in nodes.values())
    return is_open and has_gpus and not any(job.gpus for job in spec.cluster.values())
