"""A Spec to the tasks that it means and the processes that run them. Pure."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from launcher import gpus
from launcher.records.events import Planned
from launcher.records.protocol import NOT_LEAD, Hello, Process
from launcher.spec import Address, Job, Spec
from launcher.spec.address import LOCALHOST
from launcher.spec.model import BACKGROUND_JOBS, CHIEF_JOBS, TRAINING_JOBS
from launcher.text import task_name

COORDINATOR = "coordinator"
# With fewer, a task sends no tensor until its compute is done, and pipeline stages never overlap.
_LEAST_INTER_OP_THREADS = 4
_PLACEHOLDER = re.compile(r"\$(?:(\w+)|\{(\w+)\})")

Cluster = dict[str, list[str]]


class Task(Struct, frozen=True):
    name: str
    # "steps" computes its share of the lead's steps. "caller" is the program around `launcher.cluster()`.
    run: Literal["script", "server", "attached", "steps", "caller"]
    machine: str = LOCALHOST
    job: str = ""
    index: int = 0
    address: Address | None = None
    waited: bool = False
    lead: bool = False
    slot: str = ""  # its name in the spec, which it keeps when the tasks are numbered anew

    @property
    def is_server(self) -> bool:
        return self.run in ("server", "attached")

    @property
    def has_process(self) -> bool:
        """Whether an agent starts a process for this task."""
        return self.run not in ("attached", "caller")


def tasks(spec: Spec, nodes: Sequence[str] = (), with_script: bool = True) -> list[Task]:
    """Who runs what, and where. Tasks given as a count are assigned to `nodes` round-robin."""
    scripts = [name for name in spec.cluster if with_script and spec.runs_script(name)]
    waited = _waited_jobs(spec, scripts)
    lead = next((name for name in (*CHIEF_JOBS, "worker", *waited) if name in scripts), None)
    server: Literal["server", "attached"] = "attached" if spec.attaches else "server"
    turns = itertools.cycle(nodes)
    planned = []
    for name, job in spec.cluster.items():
        for index, address in enumerate(job.addresses):
            machine = address.machine
            if nodes and isinstance(job.tasks, int):
                # Even the node that we are on is reached through Slurm, which then accounts for its tasks.
                address = Address(machine := next(turns))
            planned.append(
                Task(
                    task_name(name, index),
                    "script" if name in scripts else server,
                    machine,
                    name,
                    index,
                    address,
                    waited=name in waited,
                    lead=name == lead and index == 0,
                    slot=task_name(name, index),
                )
            )
    if with_script and not scripts:
        planned.append(Task(COORDINATOR, "script", waited=True, lead=True))
    return planned


def with_script_once(planned: Sequence[Task]) -> list[Task]:
    """The lead runs the script, and the other workers compute its steps."""
    return [replace(task, run="script" if task.lead else "steps", waited=task.lead) for task in planned]


def led_by_caller(planned: Sequence[Task]) -> list[Task]:
    """The calling program takes the lead's place, and the other workers compute its steps."""
    workers = [task for task in planned if task.job in TRAINING_JOBS]
    lead = min(workers, key=lambda task: (task.job not in CHIEF_JOBS, task.index))
    return [
        replace(task, run="caller" if task is lead else "steps", lead=task is lead)
        if task in workers
        else task
        for task in planned
    ]


def is_script_once(planned: Sequence[Task]) -> bool:
    return any(task.run == "steps" for task in planned)


def without_hosts(spec: Spec, planned: Sequence[Task], absent: Collection[str]) -> list[Task] | None:
    """The other hosts' tasks, numbered anew; None if a job would have fewer than it needs."""
    lead = next((task.job for task in planned if task.lead), None)
    kept: list[Task] = []
    counts: Counter[str] = Counter()
    for task in planned:
        if task.machine not in absent or task.run == "attached":
            index = counts[task.job]
            name = task_name(task.job, index) if task.job else task.name
            kept.append(replace(task, name=name, index=index, lead=task.job == lead and not index))
            counts[task.job] += 1
    needed = Counter(task.job for task in planned)
    needed_now = {job: (job and spec.cluster[job].min_tasks) or count for job, count in needed.items()}
    is_enough = all(counts[job] >= count for job, count in needed_now.items())
    if is_script_once(planned) and not any(task.run == "caller" for task in planned):
        kept = with_script_once(kept)
    return kept if is_enough and not (absent and len(kept) == len(planned)) else None


def summary(planned: Sequence[Task]) -> list[Planned]:
    return [Planned(task.name, task.run, task.machine, task.lead) for task in planned]


def ports(planned: Sequence[Task], machine: str) -> dict[str, int | None]:
    """The ports that a host must reserve, by slot. None stands for any free port."""
    here = [task for task in planned if task.machine == machine and task.run != "attached"]
    return {task.slot: task.address.port for task in here if task.address}


def _waited_jobs(spec: Spec, scripts: list[str]) -> list[str]:
    open_to_it = [name for name in scripts if spec.cluster[name].wait is not False]
    chiefs = [name for name in open_to_it if name in CHIEF_JOBS]
    by_default = chiefs or [name for name in open_to_it if name not in BACKGROUND_JOBS]
    if spec.data_parallel:  # A worker may be the one that is writing the model.
        by_default = [name for name in open_to_it if name in TRAINING_JOBS]
    return [name for name in scripts if spec.cluster[name].wait or name in by_default] or open_to_it


def cluster(planned: Sequence[Task], addresses: Mapping[str, Address], seen_by: str = "") -> Cluster:
    """The ClusterSpec that a job sees.

    An evaluator starts no server, and whoever finds one in the ClusterSpec waits for that server
    for ever. So it is listed for itself alone.
    """
    jobs: Cluster = {}
    for task in planned:
        hidden = task.job == "evaluator" and task.run == "script" and seen_by != task.job
        if task.job and not hidden:
            jobs.setdefault(task.job, []).append(str(addresses[task.name]))
    return jobs


def target(planned: Sequence[Task], addresses: Mapping[str, Address]) -> str | None:
    return next((f"grpc://{addresses[task.name]}" for task in planned if task.is_server), None)


def threads(spec: Spec, neighbours: Sequence[Task], cores: int) -> int:
    """An even share of the cores that `threads:` leaves over on one host."""
    asked = [spec.cluster[task.job].threads for task in neighbours if task.job]
    return max(1, (cores - sum(filter(None, asked))) // max(1, asked.count(None)))


def pinned(spec: Spec, neighbours: Sequence[Task], host: Hello) -> dict[str, list[int]]:
    """Each task's CPUs, one for each of its threads. If there are too few, tasks share them."""
    if not (spec.pin and host.cpus):
        return {}
    share, turns = threads(spec, neighbours, host.cores), itertools.cycle(host.cpus)
    return {
        task.name: list(itertools.islice(turns, min(len(host.cpus), spec.cluster[task.job].threads or share)))
        for task in neighbours
        if task.job
    }


def processes(
    spec: Spec,
    planned: Sequence[Task],
    addresses: Mapping[str, Address],
    machine: str,
    host: Hello,
    arguments: Sequence[str] = (),
    incarnation: int = 0,
    is_command: bool = False,
    launch_attempt: int = 0,
) -> list[Process]:
    """The processes of one host. A command's own arguments come first, as in `bash run.sh`."""
    here = [task for task in planned if task.machine == machine and task.run != "attached"]
    share = threads(spec, here, host.cores)
    gpu_variables = gpus.variables({task.name: _gpu_request(spec, task) for task in here}, host)
    cpus = pinned(spec, here, host)
    session_target = target(planned, addresses)
    result = []
    for task in (task for task in here if task.has_process):
        job = spec.cluster.get(task.job, Job(1))
        # NumPy reads OMP_NUM_THREADS on import, so it is one value for the host: tasks share that import.
        env = ({} if "OMP_NUM_THREADS" in host.env else {"OMP_NUM_THREADS": str(share)}) | spec.env | job.env
        own = {
            "TF_NUM_INTRAOP_THREADS": str(job.threads or share),
            "TF_NUM_INTEROP_THREADS": str(max(_LEAST_INTER_OP_THREADS, job.threads or share)),
        }
        own = {name: value for name, value in own.items() if job.threads or name not in env | host.env}
        args, templates = None, spec.task_env | job.task_env
        jobs = cluster(planned, addresses, task.job) if templates or task.run == "script" else {}
        own |= {name: _fill(text, task, jobs) for name, text in templates.items()}
        own |= gpu_variables[task.name]
        if task.run == "script":
            role = {"task": {"type": task.job, "index": task.index}} if task.job else {}
            own |= {"TF_CONFIG": json.dumps({"cluster": jobs, **role}), "LAUNCH_ATTEMPT": str(launch_attempt)}
            own |= {} if task.lead else {NOT_LEAD: "1"}
            own |= {"LAUNCH_TARGET": session_target} if session_target else {}
            filled = [_fill(text, task, jobs) for text in (*spec.args, *job.args)]
            args = [*arguments, *filled] if is_command else [*filled, *arguments]
        port, own_cpus = addresses[task.name].port if task.job else None, cpus.get(task.name, [])
        process = Process(
            task.name, task.job, task.index, task.lead, args, env, own, own_cpus, port, incarnation
        )
        result.append(replace(process, runs_steps=task.run == "steps", gpus=job.gpus or 0))
    return result


def _gpu_request(spec: Spec, task: Task) -> gpus.Request:
    job = spec.cluster.get(task.job, Job(1))
    own = job.env | {name: _fill(text, task, {}) for name, text in (spec.task_env | job.task_env).items()}
    shares_training = spec.data_parallel and task.job in TRAINING_JOBS
    return gpus.Request(job.gpus, spec.env | own, gpus.VISIBLE in own, shares_training)


def placeholders(spec: Spec, text: str) -> list[str]:
    """The placeholders in the text that would be filled in."""
    known = {"job_name", "task_index", *(f"{name}_hosts" for name in spec.cluster)}
    return [match[0] for match in _PLACEHOLDER.finditer(text) if (match[1] or match[2]) in known]


def _fill(text: str, task: Task, jobs: Cluster) -> str:
    """Replace the known placeholders only: `$$`, `$HOME` and `$(…)` arrive as typed."""
    values = {f"{name}_hosts": ",".join(hosts) for name, hosts in jobs.items()}
    values |= {"job_name": task.job or COORDINATOR, "task_index": str(task.index)}
    return _PLACEHOLDER.sub(lambda match: values.get(match[1] or match[2], match[0]), text)
