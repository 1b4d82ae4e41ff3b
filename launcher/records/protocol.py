"""What the supervisor, the agents and the tasks say to each other, as JSON lines, beside the events."""

import signal
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from launcher import codec, program
from launcher.program import ProgramKind
from launcher.records import events
from launcher.records.events import Message, TraceMode
from launcher.records.placement import Placement, Trial

Stream = Literal["stdout", "stderr"]
LinkFault = Literal["unknown name", "loopback", "no answer", "refused", "no route", "stranger", "stalls"]
# How schedulers ask for a checkpoint. They go to the scripts, and the run goes on.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
NOT_LEAD = "LAUNCH_NOT_LEAD"  # A variable, so that the processes that a script starts know too.
LEAD_FIRST = "lead first "  # the prefix of the store's keys for `launcher.lead_first()`


class Process(Struct):
    task: str
    job: str
    index: int
    lead: bool
    args: list[str] | None  # None for a server
    env: dict[str, str]  # set before TensorFlow is imported; processes that agree on it share the import
    own_env: dict[str, str]
    cpus: list[int] = []  # those to pin the process to
    port: int | None = None
    incarnation: int = 0  # tells this process from earlier ones of the same task
    runs_steps: bool = False  # With no `args`: it is no TensorFlow server, and computes the lead's steps.
    gpus: int = 0  # how many its TensorFlow must see


class Member(Struct, frozen=True, array_like=True):
    job: str
    index: int
    address: str
    incarnation: int


class Roster(Struct, frozen=True):
    """The workers that can share the lead's steps. The supervisor posts one after each loss and return."""

    members: list[Member]  # the lead first
    is_enough: bool  # If not, the lead waits for the next roster.
    has_restarts_left: bool  # whether another loss would be mended

    @staticmethod
    def key(number: int) -> str:
        return f"roster {number}"


class Frame(NamedTuple):
    file: str  # below its package's parent folder, or the script's folder
    line: int
    function: str
    package: str  # "python" for the standard library, and none for the user's own code


class Thread(Struct):
    frames: list[Frame]  # the innermost first
    is_main: bool
    is_still: bool  # in the very same call as at the last inspection
    needs: list[str] | None = None  # what the ops of that call can wait for, if they are known


class Connection(NamedTuple):
    """A TCP connection, as its server sees it."""

    source: str
    source_port: int
    destination: str
    destination_port: int


class Guard(Struct):
    attached: list[str] = []  # servers that are not ours, which may call the scripts back
    password: str = ""  # where address translation hides who calls
    host_program_fd: int | None = None  # inherited; it brings the ports that `launcher.connect()` opens


# From the supervisor to an agent.


class Ping(Message):
    pass


class Proof(Struct):
    """How a host can tell that it shares a folder with the launcher. `staging/sharing.py` has both ends."""

    folder: str
    token: str = ""  # a new file in the folder, or else on its file system
    inode: int = 0  # the folder's
    digest: str = ""  # of its files, where no token can be written


class Reserve(Message):
    ports: dict[str, int | None]
    run_id: str
    proofs: dict[str, list[Proof]]  # by what the folders are for
    is_lasting: bool = True  # If not, files that stay on the host are lost with it.
    guard: Guard | None = None
    stage: str = ""  # where the run has left files on this host before
    variables: list[str] = []  # names that the host should have


class Spawn(Message):
    processes: list[Process]
    cluster: dict[str, list[str]]
    script: str
    cwd: str
    run_dir: str
    trace: TraceMode
    freeze_timeout: float
    closed: bool  # lock every listener to this machine
    staged: bool = False
    may_recur: bool = False  # The tasks may start again, so a fork parent is worth keeping.
    outlast_sigterm: bool = False  # for servers, where the scheduler signals every process at once
    terminals: dict[Stream, tuple[int, int]] = {}  # the lead's streams that are terminals: columns, lines
    stdin_fd: int | None = None  # inherited by a local agent; others get Input
    shared_seed: int | None = None  # with `data_parallel`
    is_script_once: bool = False  # Only the lead runs the script.
    rank_variables: list[str] = []  # those by which the back end tells a task its place
    restarts: int = 0
    snapshots: bool = False
    gradient_type: str = "float32"
    batch_statistics: str = "batch"
    all_reduce: str = "auto"
    scratch: str = ""  # a folder for profiles on their way, which the agent names and removes
    script_kind: ProgramKind = "script"
    module_root: str = ""  # where a module is, on a host that would not look there
    placement: Placement | None = None
    trial: Trial | None = None
    known_as: list[str] = []  # the names under which the other hosts reach this one
    password: str = ""  # the guard's, which the agent fills in
    is_checkup: bool = False  # The tasks are those of `launch doctor`.

    def search_path(self, process: Process) -> list[str]:
        return [*program.search_path(self.cwd, process.env), *filter(None, [self.module_root])]

    def home(self, process: Process) -> program.Home:
        return program.home(self.script_kind, self.script, self.search_path(process))


class Probe(Message):
    address: str
    attached: bool
    freeze_timeout: float
    incarnation: int
    once: bool = False  # The run is ending, so there is no time to tell a frozen server from a lost one.


class Signal(Message):
    number: int


class Inspect(Message):
    """The agent passes it on to its scripts, and answers with an Inspection of each task."""

    is_urgent: bool = False  # A script that is too busy to answer is interrupted.


class Knock(Message):
    """Asks whether anything listens at an address on the agent's host. The answer is a Knock too."""

    address: str
    answers: bool = False


class Input(Message):
    data: bytes  # empty at the end


class Written(Message):
    """Output has reached its destination, so the agent may read that much more."""

    stream: Stream
    count: int


class CloseStdout(Message):
    pass


class Clear(Message):
    """Ends every process of the attempt. The agent answers with Clear, and then reports no more of them."""


class Finish(Message):
    """Ends the run. The agent sends the job's files, and then answers with Finish."""

    problem: str = ""  # why the files stay on the host


# A transfer of files, in either direction. `staging/transfer.py` has both ends.


class Entry(Struct, array_like=True):
    """A file, a symbolic link or an empty folder."""

    name: bytes
    key: str = ""  # Only for files: a hash of the path, a dash, and a hash of the version.
    size: int = 0
    modified_ns: int = 0
    executable: bool = False
    link: bytes = b""
    is_cached: bool = False  # The host keeps it for later runs.
    is_output: bool = False  # The job wrote it before the run was resumed.
    is_unchanged: bool = False  # since it was sent as output


class Piece(Struct, array_like=True):
    entry: int  # its index in the last Offer
    offset: int
    data: bytes
    is_last: bool


class Transfer(Message):
    number: int  # the transfer's id, which all its messages carry
    files: int
    size: int


class Offer(Message):
    number: int
    index: int  # a sequence number, so that a lost message is noticed
    entries: list[Entry]


class Wanted(Message):
    number: int
    index: int
    offsets: list[int | None]  # for each entry, the offset from which its data is needed


class Pieces(Message):
    number: int
    index: int
    pieces: list[Piece]


class Taken(Message):
    number: int
    index: int


class Sent(Message):
    number: int
    index: int


class Received(Message):
    """All is in place, or the receiver has given up."""

    number: int
    problem: str = ""


# For `launch doctor`.


class Survey(Message):
    """The agent answers with Surveyed, and listens on these ports until its tasks start."""

    ports: list[int]
    token: str  # what a caller must send first


class Surveyed(Message):
    versions: dict[str, str | None]
    memory: int
    free_disk: int  # on the disk that holds its stages
    addresses: list[str]
    free_ports: tuple[int, int]  # its kernel's range of ephemeral ports


class Dial(Message):
    """Test the link to another host. The agent answers with Dialled."""

    peer: str
    name: str  # the host name that tasks would connect to
    ports: list[int]
    token: str
    measures: bool  # whether to measure the bandwidth too
    is_self: bool


class Dialled(Message):
    peer: str
    addresses: list[str]  # that the name stands for
    source: str = ""  # the caller's own address on that route
    port: int = 0  # the last that was tried
    fault: LinkFault | None = None
    latency_s: float | None = None  # of a round trip
    bytes_per_s: float | None = None


class Devices(Message):
    """From a task: the GPUs that its TensorFlow sees."""

    gpus: list[str]  # their models
    visible: str | None  # its CUDA_VISIBLE_DEVICES
    problem: str  # if they are fewer than it was given
    why_none: str  # if it sees none, and was given none


class AttachedServer(Struct):
    gpus: int
    latency_s: float
    bytes_per_s: float


class AllReduce(Message):
    """Has a task take part in a test all-reduce. The answer is an AllReduce too."""

    attached: dict[str, str] = {}  # Sum on these servers instead: each task's address.
    seconds: float = 0
    problem: str = ""
    servers: dict[str, AttachedServer] = {}


# From one agent to another, through the supervisor.


class Identify(Message):
    """Asks which user owns a connection's client end. The supervisor fills in whom to ask."""

    connection: Connection
    number: int
    asker: str = ""
    translated: list[str] = []  # the asker's addresses that no interface of its own has
    route: list[str] = []  # the further hosts that have the caller's address
    is_passed_on: bool = False


class Identified(Message):
    question: Identify
    stranger: str | None  # None for the run's user, and empty for a caller that has hung up
    is_foreign: bool = False  # No host of the run has its address.


# To a task, through its agent.


class Go(Message):
    pass


class Abandon(Message):
    """SIGTERM has been sent after a fault. A script with no handler for it is to end at once."""


class Window(Message):
    """Open or close a profiler window. The lead asks for it, and the supervisor tells the others."""

    number: int
    open: bool


class WindowReady(Message):
    """From a task: it has opened or closed the window. To the lead: all tasks have."""

    number: int
    open: bool


class KeyValue(Message):
    """From a task: offer a key's value, or with none ask for it. To a task: the first value offered."""

    key: str
    value: str | None = None


class SaveSnapshot(Message):
    """From the lead: a piece of the snapshot of a call of `fit`. The answer has no data.

    A piece at offset 0 begins a new file. A lead that shares the disk may fill it, and send only the end.
    """

    number: int
    offset: int
    data: bytes = b""
    is_last: bool = False
    problem: str = ""
    path: str = ""  # of that file, in the answer


class LoadSnapshot(Message):
    """From the lead: asks for a piece of a snapshot. The answer has the data, or none at the end."""

    number: int
    offset: int
    data: bytes = b""


class Lock(Message):
    pass


# To the supervisor.


class Hello(Message):
    hostname: str
    cores: int
    env: dict[str, str]
    version: str = ""
    tensorflow: str | None = None
    caller: str | None = None  # our address, as its sshd sees it
    cpus: list[int] = []  # those that tasks can be pinned to, the threads of one core side by side
    gpus: list[str] = []  # as CUDA_VISIBLE_DEVICES names them
    unguardable: str | None = None  # why it cannot close its ports
    python: str = ""  # its path


class Addresses(Message):
    own: list[str] = []
    translated: list[str] = []  # that its names resolve to, and that none of its interfaces has


class Pong(Message):
    sent: float


class Reserved(Message):
    ports: dict[str, int]
    shared: list[str]  # the keys of the proofs that hold
    stage: str
    has_copy: bool
    unset: list[str] = []  # of the `variables`


class Serving(Message):
    """A server has started, or a script has become one by calling `server.join()`."""


class Exiting(Message):
    """A script has ended, and so have its exit handlers."""


class OwnConfig(Message):
    """A script has overwritten TF_CONFIG."""


class KnowsCluster(Message):
    """A script that runs once has looked at the cluster, and blocks until it gets this message back."""

    reason: str


class Stacks(Message):
    threads: list[Thread]
    native_ids: list[int]  # of the other threads that Python started


class Inspection(Message):
    cpu_s: float  # so far, with the processes that it started
    is_reading: bool  # a native thread waits for a disk, a pipe or a socket that is not gRPC's
    threads: list[Thread]


class Lingering(Message):
    """A script has ended well, and keeps its server up for its peers until it is told to Go."""


class Listening(Message):
    """Something listens on the task's own port."""


class Ready(Message):
    incarnation: int


class Output(Message):
    stream: Stream
    data: bytes


class InputTaken(Message):
    pass


class Raised(Message):
    code: int
    summary: str
    traceback: str
    from_peer: bool  # the kind of error that another task's failure sets off
    frames: list[Frame] = []
    advice: str | None = None


class Lost(Message):
    reason: str
    incarnation: int


class Refused(Message):
    """The cluster cannot start, and a restart would not help."""

    reason: str


class Signalled(Message):
    number: int
    direct: bool  # not through the reaper, so Slurm has signalled the tasks too


_KINDS = [kind for kind in Message.__subclasses__() if kind.__module__ == __name__]
decode = codec.Decoder[Message](*_KINDS, *events.KINDS).decode
_task_decoder = codec.Decoder[Message](
    events.Started | events.Joining | events.Note | events.Notice | events.Placed | events.Measured,
    events.Training | events.Sharing | events.Regrouped | events.Resumed | events.Fitting,
    events.Steps | events.Trace | events.Profile | events.Graph | Window | WindowReady,
    Serving | Exiting | Lingering | Raised | Refused | OwnConfig | KnowsCluster | Stacks,
    KeyValue | SaveSnapshot | LoadSnapshot | Devices | AllReduce,
)


def decode_from_task(line: bytes, task: str) -> Message:
    """A script shares its process with our code, and may write anything to any descriptor."""
    try:
        message = _task_decoder.decode(line, spell_out=True)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        message = events.Notice(f"some timing data was lost: {task} sent a message that could not be read")
    message.task = task
    return message


def encode(message: Message) -> bytes:
    return codec.encode(message) + b"\n"
