"""The records of `events.jsonl`, format 1.

Stored runs must open in every later release: add fields with defaults, and never rename one.
"""

import enum
import operator
import time as clock
from typing import Literal

from msgspec import Struct, field, structs

from launcher.program import ProgramKind
from launcher.records.placement import Layout, Node, Probe

FORMAT = 1
StepKind = Literal["span", "session", "function", "loop"]
TraceMode = Literal["off", "sample", "all"]
TrainingWay = Literal["shared", "strategy", "alone", "own loop"]
ThreadKind = Literal["main", "other", "helper"]  # a helper is a queue runner, or the like
Status = Literal["succeeded", "failed", "interrupted", "running"]


class Message(Struct, tag_field="kind", tag=str.lower, omit_defaults=True, kw_only=True):
    time: float = field(default_factory=clock.time)
    task: str = ""


class Event(Message):
    """A message that is kept. In the log, `time` is on the launcher's clock."""


class Planned(Struct):
    name: str
    run: str
    host: str
    lead: bool


class Failure(Struct):
    task: str | None
    reason: str
    details: str = ""
    diagnosis: str | None = None
    stacks: str = ""  # of a hang


class RunBegan(Event):
    """The launcher has started. Each `--resume` adds another of these."""

    format: int
    version: str
    command: list[str]
    backend: str
    trace: TraceMode
    run_id: str = ""
    program: ProgramKind = "script"
    cwd: str = ""
    spec: str = ""  # as YAML, with `--set` applied and its secrets left out
    spec_path: str = ""
    overridden: list[str] = []  # the keys of `--set`
    batch_job: str = ""  # the id of the Slurm job that the launcher ran in
    placement: str = ""  # as YAML
    fingerprints: dict[str, str] = {}  # of what was redacted, by the spec's key or the argument's place


class Queued(Event):
    """The run waits for its allocation."""


class AttemptBegan(Event):
    tasks: list[Planned]
    data_parallel: bool = False


class Shrunk(Event):
    """The attempt goes on with these tasks, numbered anew."""

    tasks: list[Planned]
    absent: dict[str, str]  # each host that stays away, and why


class ClusterKnown(Event):
    """The script turned out to know of the cluster. From now on it runs on every worker."""

    reason: str


class StartedOver(Event):
    """The attempt begins again for that reason, with these tasks."""

    tasks: list[Planned]


class Replaced(Event):
    """A task was lost, and is to come back alone."""

    reason: str


class Returned(Event):
    """A lost task's replacement is ready."""


class PhaseEnded(Event):
    name: str


class Clock(Event):
    """How far a host's clock is ahead of the launcher's."""

    host: str
    offset_s: float
    error_s: float


class Started(Event):
    pid: int
    forked: bool


class Joining(Event):
    """A script began, or finished, connecting to its cluster."""

    done: bool
    addresses: list[str] = []


class Exited(Event):
    code: int  # negative for a signal
    cpu_s: float
    peak_rss_mb: float
    out_of_memory: bool = False


class Usage(Event):
    tasks: dict[str, tuple[float, float]]  # CPU seconds so far, resident MB


class CallState(enum.IntEnum):
    PLAIN = 0
    TRACED = 1
    WARMING = 2  # it built a graph


class Gap(Struct, array_like=True, omit_defaults=True, gc=False):
    """From a call's end to the next step's start, in microseconds. Calls before the loop have none."""

    python: int
    input: int
    is_before_warming: bool = False  # Then the script may have built a model in it.


class LeadTime(Struct, array_like=True, frozen=True):
    """The microseconds that the lead spent on some calls of a shared step."""

    calls: int = 0
    graph: int = 0  # running its own share
    sums: int = 0  # of that, with a sum under way
    plumbing: int = 0  # outside the graph: sending rows, and watching variables

    def __add__(self, other: "LeadTime") -> "LeadTime":
        return LeadTime(*map(operator.add, structs.astuple(self), structs.astuple(other)))


class Calls(Struct, omit_defaults=True):
    name: str
    kind: StepKind
    micros: list[int]
    items: float = 0
    grew: int = 0  # calls that found the graph larger than at the call before
    # These two run parallel to `micros`, and are empty if they would be all zeros.
    states: list[CallState] = []
    inputs: list[int] = []  # spent in `next()` on a tf.data iterator during the call
    gaps: list[Gap] = []
    thread: ThreadKind = "main"
    source: str = ""  # the user's line that first called it
    gap_lines: dict[str, int] = {}  # where that thread was found between steps, and how often
    lead_time: LeadTime | None = None  # of the plain calls

    @property
    def all_states(self) -> list[CallState]:
        return self.states or [CallState.PLAIN] * len(self.micros)


class Steps(Event):
    calls: list[Calls]
    metrics: dict[str, list[tuple[float, float | None]]] = {}  # seconds before `time`, value
    metric_steps: dict[str, list[int]] = {}  # the step of each of those points
    metric_owners: dict[str, str] = {}  # the step whose calls those count, if not the most called one
    tracing_us: int = 0  # that the main thread spent on opening, closing and reading traces
    has_more: bool = False


class Variable(Struct, array_like=True):
    name: str
    bytes: int
    task: str
    user: str  # the op that uses it in the forward pass


class Graph(Event):
    """What a trace doesn't say of the graph behind a step. Sent once."""

    number: int
    inputs: dict[str, list[str]]
    sizes: dict[str, int]  # of outputs, where they are fixed
    sources: dict[str, str]  # the user's file:line
    variables: list[Variable]
    updates: dict[str, int]  # the optimiser's ops, with the position of their variable; -1 for several
    scope_like_ops: list[str] = []  # ops such as `add_5`, whose names could be taken for a layer's
    inner_sums: dict[str, int] = {}  # the fixed sizes of the sums in a shared step's loops and branches


class Op(Struct, array_like=True, omit_defaults=True, gc=False):
    """One run of an op. Times here and below are microseconds since 1970, on its task's clock."""

    task: str
    name: str
    type: str
    start: int
    end: int
    bytes: int | None = None  # of the vector, if it is a shared step's sum


class Transfer(Struct, array_like=True, gc=False):
    """A tensor sent between tasks, on the receiver's clock. A profile has a record for each end."""

    source: str
    destination: str
    tensor: str
    start: int
    end: int
    bytes: int | None = None
    key: str = ""


class Interval(Struct, array_like=True):
    step: str
    call: int  # from 1
    start: int
    end: int
    graph: int = 0  # the number of its task's Graph
    is_warming: bool = False
    input: int = 0  # as in Calls.inputs

    @property
    def is_warm(self) -> bool:
        return self.call > 1 and not self.is_warming


class Trace(Event):
    """One `Session.run`, over all tasks."""

    interval: Interval
    ops: list[Op]
    transfers: list[Transfer]
    inputs: dict[str, list[str]]
    truncated: bool = False
    used_gpu: bool = False  # Then an op's time may be only that of starting its kernel.


class Profile(Event):
    """One process in one window of TensorFlow's profiler. The lead adds its steps and their graphs."""

    window: int
    start: int
    end: int
    ops: list[Op]
    sends: list[Transfer]
    receives: list[Transfer]
    intervals: list[Interval] = []
    inputs: dict[str, list[str]] = {}
    sizes: dict[str, int] = {}
    truncated: bool = False
    unfinished: list[Interval] = []  # calls that were under way when it closed
    stages: dict[str, int] = {}  # each tf.data stage's own microseconds, by its path from the last stage
    used_gpu: bool = False


class Training(Event):
    """How a script trains, among several workers: shared out by us or by its strategy, or by itself."""

    way: TrainingWay


class Repeated(Struct, array_like=True):
    """Work on the batch that every worker repeats, or that the lead does alone, because of one op."""

    op: str
    type: str
    source: str  # the user's file:line
    share: float  # of the step's work


class Sharing(Event):
    """How a step is shared among the workers. The lead sends it for each graph of that step."""

    step: str
    workers: int
    rows: int  # in the batch at that time
    shared_share: float  # of the work on the batch, by an estimate of its arithmetic
    bytes_per_step: int  # that each worker adds to the sums
    repeated: list[Repeated] = []  # the largest first
    reason: str = ""  # why it is not shared at all


class Regrouped(Event):
    """The lead has finished a step with a new group, after a worker was lost or has come back."""

    lost_s: float  # from the start of the first try to the end of the last, less a usual step
    steps_redone: int


class Resumed(Event):
    """A `fit` goes on from a snapshot. This many calls of its step were made in earlier attempts."""

    step: str
    calls: int


class Fitting(Event):
    """A `fit` has made its first step. After a restart, this tells what the script's own checkpoint kept."""

    step: str
    calls: int  # of that step in this process, before
    epoch: int
    epochs: int | None
    iterations: int | None  # the optimiser's count before it, if that step added just one


class Placed(Event):
    """The main step under a placement."""

    layout: Layout


class Measured(Event):
    """A trial of `launch place` has measured this step. It occurs only in their scratch runs."""

    step: str
    nodes: list[Node] = []
    chunks: dict[str, int] = {}
    probe: Probe | None = None
    was_on_one_task: bool = False  # without a placement


class Note(Event):
    """What could not be measured. It is in the report, and not shown during the run."""

    text: str


class Notice(Event):
    text: str


class AttemptEnded(Event):
    failure: Failure | None


class RunEnded(Event):
    status: Status
    exit_code: int
    failure: Failure | None


KINDS = Event.__subclasses__()
