"""The spec's keys. The reader and the JSON Schema both come from these classes."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from launcher.spec.address import LOCALHOST, Address
from launcher.spec.forms import DURATION, LEAST_BYTES, SIZE

MAX_TASKS = 10_000
JOB_NAME = r"^[A-Za-z][A-Za-z0-9_]*$"
CHIEF_JOBS = ("chief", "master")
TRAINING_JOBS = ("chief", "worker")  # those that TensorFlow's collectives span
BACKGROUND_JOBS = ("ps", "evaluator")
SCRIPT_JOBS = (*CHIEF_JOBS, "worker", *BACKGROUND_JOBS)
# What a saved TF_CONFIG holds besides `cluster`. They describe one process, so they are passed over.
TF_CONFIG_KEYS = ("task", "environment", "rpc_layer")

Count = Annotated[int, Meta(ge=1, le=MAX_TASKS)]
Bytes = Annotated[int, Meta(ge=LEAST_BYTES, le=10**15)]
Seconds = Annotated[float, Meta(gt=0, le=10_000_000)]
Env = Annotated[dict[str, str], Meta(description="Environment variables; values arrive as typed")]
TaskEnv = Annotated[
    dict[str, str],
    Meta(description="Variables in which $job_name, $task_index and $<job>_hosts are filled in"),
]
Args = Annotated[
    tuple[str, ...],
    Meta(description="Script arguments; $job_name, $task_index and $<job>_hosts are filled in"),
]
Python = Annotated[str | None, Meta(description="The Python on other hosts that has tf-launch installed")]
Workdir = Annotated[str | None, Meta(description="The working directory of scripts on other hosts")]


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Job(_Section, frozen=True):
    """Tasks that share a name."""

    tasks: Annotated[Count | tuple[str, ...], Meta(description="A count, or a list of host:port")]
    run: Annotated[Literal["script", "server"] | None, Meta(description="What each task runs")] = None
    wait: Annotated[bool | None, Meta(description="The run isn't over until these tasks exit")] = None
    threads: Annotated[Count | None, Meta(description="Compute threads for each task")] = None
    gpus: Annotated[Annotated[int, Meta(ge=0, le=64)] | None, Meta(description="GPUs for each task")] = None
    env: Env = {}
    args: Args = ()
    task_env: TaskEnv = {}
    memory: Annotated[Bytes | None, Meta(description="For each task, such as 4GB")] = None
    replace: Annotated[bool, Meta(description="A lost task comes back alone; it counts as a restart")] = False
    min_tasks: Annotated[
        Count | None, Meta(description="A restart may go on with this many, if hosts stay away")
    ] = None

    @property
    def addresses(self) -> list[Address]:
        if isinstance(self.tasks, int):
            return [Address(LOCALHOST)] * self.tasks
        return [Address.parse(text) for text in self.tasks]


class Host(_Section, frozen=True):
    """Settings for one host."""

    python: Python = None
    workdir: Workdir = None
    address: Annotated[str | None, Meta(description="The name or IP address that peers use")] = None
    user: Annotated[str | None, Meta(description="The user that ssh logs in as")] = None


class Slurm(_Section, frozen=True):
    """The allocation to ask for, when launch is not already inside one."""

    nodes: Count = 1
    partition: str | None = None
    time: str | None = None
    account: str | None = None
    flags: Annotated[tuple[str, ...], Meta(description="More options for salloc")] = ()


class Kubernetes(_Section, frozen=True):
    """Where the pods run, and what they are made of."""

    image: Annotated[str | None, Meta(description="An image with this version of tf-launch")] = None
    namespace: str | None = None
    context: Annotated[str | None, Meta(description="A context of the kubeconfig")] = None
    pod: Annotated[dict[str, Any], Meta(description="Merged into each pod's manifest")] = {}


class Spec(_Section, frozen=True):
    """A TensorFlow cluster, for tf-launch."""

    cluster: Annotated[dict[str, Job], Meta(description="Job names and their tasks, as in a ClusterSpec")]
    backend: Annotated[
        Literal["local", "ssh", "slurm", "kubernetes", "attach"],
        Meta(description="How tasks start; ssh is the default if a host is remote"),
    ] = "local"
    env: Env = {}
    args: Args = ()
    task_env: TaskEnv = {}
    pass_env: Annotated[
        tuple[str, ...], Meta(description="Variables of your shell that reach every host")
    ] = ()
    send: Annotated[
        tuple[str, ...], Meta(description="Files and folders of any size for hosts with no shared disk")
    ] = ()
    data_parallel: Annotated[
        bool, Meta(description="A Keras script for one machine trains on all workers")
    ] = False
    gradient_type: Annotated[
        Literal["float32", "bfloat16"], Meta(description="How large gradients travel between hosts")
    ] = "float32"
    batch_statistics: Annotated[
        Literal["batch", "worker"], Meta(description="Whose rows BatchNormalization uses in a shared step")
    ] = "batch"
    snapshots: Annotated[bool, Meta(description="Keep what a shared fit needs to go on after a loss")] = True
    all_reduce: Annotated[
        Literal["auto", "host", "ring"], Meta(description="How a shared step sums: auto is NCCL on GPUs")
    ] = "auto"
    pin: Annotated[bool, Meta(description="Give each task cores of its own")] = False
    restarts: Annotated[int, Meta(ge=0, le=1000, description="Restarts and replacements after a loss")] = 0
    start_timeout: Annotated[Seconds, Meta(description="Seconds for every task to become ready")] = 120.0
    freeze_timeout: Annotated[Seconds, Meta(description="Seconds that a task may fail to answer")] = 30.0
    grace_period: Annotated[
        float, Meta(ge=0, le=10_000_000, description="Seconds that scripts get after a signal")
    ] = 10.0
    stall_notice: Annotated[Seconds, Meta(description="Seconds of silence before stacks are shown")] = 120.0
    hang_timeout: Annotated[Seconds | None, Meta(description="Seconds until a hang ends the attempt")] = None
    expose: Annotated[bool, Meta(description="No guard: anybody who reaches the ports may use them")] = False
    clients: Annotated[
        tuple[str, ...], Meta(description="Other hosts and networks that may use the servers of launch serve")
    ] = ()
    python: Python = None
    workdir: Workdir = None
    hosts: Annotated[dict[str, Host], Meta(description="Settings for single hosts")] = {}
    slurm: Slurm = Slurm()
    kubernetes: Kubernetes = Kubernetes()

    @property
    def attaches(self) -> bool:
        """Whether its servers are up already."""
        return self.backend == "attach"

    def warnings(self) -> list[str]:
        """Warnings about keys that do less than they seem to."""
        jobs, found = self.cluster.items(), []
        used = [key for key in ("replace", "min_tasks") if any(getattr(job, key) for _, job in jobs)]
        if not self.restarts:
            found += [f"`{key}` does nothing while `restarts` is 0; raise that" for key in used]
        elif self.data_parallel and any(
            job.replace and job.run for name, job in jobs if name in TRAINING_JOBS
        ):
            found.append("workers that run the script cannot be replaced alone, so a loss restarts them all")
        found += [
            f"'{name}' is a job of servers; to run the script there, write '{name.lower()}'. "
            "To keep it so, add `run: server`"
            for name, job in jobs
            if name not in SCRIPT_JOBS and name.lower() in SCRIPT_JOBS and not job.run
        ]
        if self.expose:
            found.append(
                "with `expose`, TensorFlow runs whatever anybody sends to the cluster's ports, as you"
            )
        placeholder = rf"\$\{{?(task_index|job_name|({'|'.join(self.cluster)})_hosts)\b"
        found += [
            f"`env` values arrive as typed; to have {name} filled in, move it to `task_env`"
            for env in (self.env, *(job.env for _, job in jobs))
            for name, value in env.items()
            if re.search(placeholder, value)
        ]
        return [f"warning: {text}" for text in found]

    def runs_script(self, job: str) -> bool:
        by_default = CHIEF_JOBS if self.attaches else SCRIPT_JOBS
        run = self.cluster[job].run
        return run == "script" if run else job in by_default

    def host(self, machine: str) -> Host:
        own = self.hosts.get(machine, Host())
        return Host(own.python or self.python, own.workdir or self.workdir, own.address, own.user)


def json_schema() -> dict[str, Any]:
    """The model's schema, widened by the short forms that the reader accepts."""
    _, definitions = msgspec.json.schema_components([Spec])
    spec, job = definitions.pop("Spec"), definitions["Job"]["properties"]
    as_typed = {"type": ["string", "number", "boolean", "null"]}
    for keys in (spec["properties"], job):
        keys["task_env"]["additionalProperties"] = as_typed
        keys["env"]["additionalProperties"] = keys["args"]["items"] = as_typed
    definitions["Slurm"]["properties"]["time"] = definitions["Slurm"]["properties"]["account"] = as_typed
    for key in ("start_timeout", "freeze_timeout", "grace_period", "stall_notice", "hang_timeout"):
        number = spec["properties"][key]
        spec["properties"][key] = {name: number.pop(name) for name in ("description", "default")}
        spec["properties"][key]["anyOf"] = [number, {"type": "string", "pattern": DURATION}]
    job["memory"]["anyOf"].append({"type": "string", "pattern": SIZE})
    job["tasks"]["anyOf"].append({"type": "string"})
    cluster = spec["properties"]["cluster"]
    cluster["additionalProperties"] = {"anyOf": [*job["tasks"]["anyOf"], cluster["additionalProperties"]]}
    cluster |= {"minProperties": 1, "propertyNames": {"pattern": JOB_NAME}}
    spec["properties"] |= {key: {"description": "Ignored: part of a TF_CONFIG"} for key in TF_CONFIG_KEYS}
    spec["patternProperties"] = {"^x-": {"description": "Ignored: a place for anchors"}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **spec, "$defs": definitions}
