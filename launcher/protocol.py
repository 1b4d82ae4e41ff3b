"""What the supervisor, the agents and the tasks say to each other, as JSON lines, beside the events."""

import functools
import operator
import os
import queue
import signal
import threading
from typing import Literal

import msgspec
from msgspec import Struct

from launcher import events
from launcher.events import AnyEvent, Message, TraceMode

Stream = Literal["stdout", "stderr", "stack"]
# How schedulers ask for a checkpoint. They go to the scripts, and the run goes on.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Process(Struct):
    task: str
    job: str
    index: int
    lead: bool
    args: list[str] | None  # None for a server
    env: dict[str, str]  # set before TensorFlow is imported; processes that agree on it share the import
    own_env: dict[str, str]
    cpus: list[int] = []  # to pin it to


# From the supervisor to an agent.


class Ping(Message):
    pass


class Reserve(Message):
    ports: dict[str, int | None]
    run_id: str
    landmarks: dict[str, str]  # fingerprints by path, to learn which disks are shared


class File(Message):
    """A piece of a file, in either direction."""

    name: bytes
    offset: int
    data: bytes
    executable: bool


class Start(Message):
    processes: list[Process]
    cluster: dict[str, list[str]]
    script: str
    cwd: str
    run_dir: str
    trace: TraceMode
    freeze_timeout: float
    closed: bool  # lock every listener to this machine
    staged: bool = False
    outlast_sigterm: bool = False  # for servers, where the scheduler signals every process at once
    terminals: dict[Stream, tuple[int, int]] = {}  # the lead's streams that are terminals: columns, lines
    stdin_fd: int | None = None  # inherited by a local agent; others get Input
    shared_seed: int | None = None  # with `data_parallel`
    gradient_type: str = "float32"
    scratch: str = ""  # a folder for profiles on their way, which the agent names and removes


class Probe(Message):
    address: str
    attached: bool
    once: bool = False  # The run is ending, so there is no time to tell a frozen server from a lost one.


class Signal(Message):
    number: int


class ShowStack(Message):
    pass


class Input(Message):
    data: bytes  # empty at the end


class Written(Message):
    """Output has reached its destination, so the agent may read that much more."""

    stream: Stream
    count: int


class CloseStdout(Message):
    pass


class Finish(Message):
    """End every process. The agent answers in kind, saying whether it has sent the job's files."""

    with_files: bool = False


class Discard(Message):
    """The files have arrived, so the host's copy may go."""


# To a task, through its agent.


class Go(Message):
    pass


class Window(Message):
    """Open or close a profiler window. The lead asks for it, and the supervisor tells the others."""

    number: int
    open: bool


class WindowReady(Message):
    """From a task: it has done as told. To the lead: all have."""

    number: int
    open: bool


class Post(Message):
    """From a task: offer a key's value, or with none ask for it. To a task: the first value offered."""

    key: str
    value: str | None = None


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


class Pong(Message):
    sent: float


class Reserved(Message):
    ports: dict[str, int]
    landmarks: list[str]
    stage: str
    has_copy: bool


class Serving(Message):
    """A server has started, or a script has become one by calling `server.join()`."""


class Lingering(Message):
    """A script has ended well, and keeps its server up for its peers until it is told to Go."""


class Listening(Message):
    """Something listens on the task's own port."""


class Ready(Message):
    pass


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


class Lost(Message):
    reason: str


class Refused(Message):
    """The cluster cannot start, and a restart would not help."""

    reason: str


class Signalled(Message):
    number: int
    direct: bool  # not through the warden, so Slurm has signalled the tasks too


_PASSING = [kind for kind in Message.__subclasses__() if kind.__module__ == __name__]
_decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(
    functools.reduce(operator.or_, _PASSING, AnyEvent)
)
decode = _decoder.decode
_task_decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(
    (events.Started | events.Joining | events.Training | events.Note | events.Notice)
    | (events.Steps | events.Trace | events.Profile | events.Graph)
    | (Window | WindowReady | Post | Serving | Lingering | Raised | Refused)
)


def decode_from_task(line: bytes, task: str) -> Message:
    """A script shares its process with our code, and may write anything to any descriptor."""
    try:
        message = _task_decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        message = events.Notice(f"some timing data was lost: {task} sent a message that could not be read")
    message.task = task
    return message


def encode(message: Message) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


class Lines:
    """Splits a stream of chunks into lines."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        self._partial += chunk
        if b"\n" not in chunk:
            return []
        *lines, rest = bytes(self._partial).split(b"\n")
        self._partial = bytearray(rest)
        return lines


class Outbox:
    """Writes from a thread of its own, so that a dead link never blocks the sender."""

    def __init__(self, fd: int) -> None:
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drain, args=(fd,), daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        self._queue.put(encode(message))

    def send_encoded(self, line: bytes) -> None:
        self._queue.put(line)

    def close(self, timeout: float = 0) -> None:
        self._queue.put(None)
        self._thread.join(timeout)

    def _drain(self, fd: int) -> None:
        try:
            while (data := self._queue.get()) is not None:
                write_all(fd, data)
        except OSError:
            pass  # The reading side notices that the peer is gone.
        finally:
            os.close(fd)
