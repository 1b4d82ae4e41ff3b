"""What is known of a host. Hosts outlive attempts."""

import enum
from dataclasses import dataclass, field

from launcher.records import protocol
from launcher.supervisor.causes.blame import Fault


class HostState(enum.Enum):
    DOWN = enum.auto()
    CONNECTING = enum.auto()
    RESERVING = enum.auto()
    READY = enum.auto()
    CLEARING = enum.auto()  # of an attempt's processes
    FINISHING = enum.auto()  # It is sending the job's files.
    FINISHED = enum.auto()


@dataclass
class HostRecord:
    name: str
    state: HostState = HostState.DOWN
    ports: dict[str, int | None] = field(default_factory=dict)  # by the tasks' names in the spec
    hello: protocol.Hello | None = None
    reserved: protocol.Reserved | None = None
    addresses: protocol.Addresses = field(default_factory=protocol.Addresses)
    problem: str = ""  # why it is down
    refusal: Fault | None = None  # a port that it could not reserve
    is_signalled: bool = False  # Its scheduler has signalled its tasks directly.
    called_at: float = 0  # on the cluster's `start_clock`
    warned_at: float | None = None  # It was told to end, and has the grace period left.
    eviction: str = ""  # why it was told to end

    @property
    def is_joining(self) -> bool:
        return self.state in (HostState.CONNECTING, HostState.RESERVING)


def mismatch(hello: protocol.Hello, versions: dict[str, str | None]) -> str | None:
    """Why the host's packages do not fit, if so. `versions` are this machine's, of those that must match."""
    for package, theirs in (("tf-launch", hello.version), ("TensorFlow", hello.tensorflow)):
        if theirs != (ours := versions.get(package, theirs)):
            found = f"{package} {theirs}" if theirs else f"no {package}"
            return f"has {found}, and this machine has {ours}; install that, or set `python` in the spec"
    return None
