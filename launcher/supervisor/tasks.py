"""One incarnation of a task: its state, and what it has told us."""

import enum
from dataclasses import dataclass, field

from launcher.plan import Task
from launcher.records import protocol
from launcher.records.events import Exited, Joining, Message, Started
from launcher.spec import Address

_TAIL_BYTES = 1 << 13


class State(enum.IntEnum):
    """The states of a task, which it only passes in this order."""

    PENDING = enum.auto()
    SPAWNED = enum.auto()  # Its host has the order.
    STARTED = enum.auto()  # A server that does not answer yet.
    READY = enum.auto()  # A script that is held until all are ready.
    RUNNING = enum.auto()
    SERVING = enum.auto()  # A server, a worker that takes steps, or a script in `server.join()`.
    EXITING = enum.auto()  # The script is over, and its interpreter is on its way out.
    LINGERING = enum.auto()  # The script is over, and keeps its server up for its peers.
    RAISED = enum.auto()
    FROZEN = enum.auto()
    GONE = enum.auto()


_STATE_AFTER: dict[type[Message], State] = {
    protocol.Ready: State.SERVING,
    protocol.Exiting: State.EXITING,
    protocol.Lingering: State.LINGERING,
    protocol.Raised: State.RAISED,
    protocol.Lost: State.FROZEN,
    Exited: State.GONE,
}


@dataclass
class TaskRecord:
    plan: Task
    host: str  # whose agent runs it, or for an attached server would
    incarnation: int = 0  # tells this process from earlier ones of the same task
    restarts: int = 0  # how many had been used when it was started
    address: Address | None = None
    state: State = State.PENDING
    kill_at: float | None = None
    is_killed: bool = False
    is_evicted: bool = False  # The eviction is its fault, whatever its exit status.
    listening: bool = False
    has_own_config: bool = False  # It has overwritten TF_CONFIG.
    joining: Joining | None = None
    joining_since: float = 0
    raised: protocol.Raised | None = None
    exit: Exited | None = None
    exited_at: float = 0
    peak_mb: float = 0
    tail: bytes = b""  # of its output
    inspections: list[protocol.Inspection] = field(default_factory=list)  # the last two

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def is_script(self) -> bool:
        return self.plan.run == "script"

    @property
    def is_alive(self) -> bool:
        """Whether it has a process of ours, or is about to."""
        return self.plan.has_process and State.PENDING < self.state < State.GONE

    @property
    def is_working(self) -> bool:
        """Whether its script is under way. It is stopped first, so that it can save through the others."""
        return self.state in (State.RUNNING, State.EXITING, State.RAISED)

    @property
    def has_finished(self) -> bool:
        return self.state in (State.EXITING, State.LINGERING) or bool(self.exit and not self.exit.code)

    def advance(self, state: State) -> None:
        self.state = max(self.state, state)

    def update(self, message: Message, now: float) -> None:
        self.advance(_STATE_AFTER.get(type(message), self.state))
        match message:
            case Started() if self.plan.run == "steps":  # The lead connects when it has a step to share.
                self.advance(State.SERVING)
            case Started():
                self.advance(State.READY if self.is_script else State.STARTED)
            case protocol.Serving() if self.is_script:
                self.advance(State.SERVING)
            case protocol.Listening():
                self.listening = True
            case protocol.OwnConfig():
                self.has_own_config = True
            case Joining():
                self.joining, self.joining_since = None if message.done else message, now
            case protocol.Raised():
                self.raised = message
            case Exited():
                self.exit, self.exited_at = message, now
            case protocol.Output():
                self.tail = (self.tail + message.data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            case protocol.Inspection():
                self.inspections = [*self.inspections[-1:], message]
