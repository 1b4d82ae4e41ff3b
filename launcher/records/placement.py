"""A placement, and a step's graph as the launcher and the tasks both see it."""

from typing import Literal

from msgspec import Struct

REST = "*"  # the name that matches whatever no other name does
HOME = "coordinator"


class Placement(Struct, frozen=True, omit_defaults=True):
    """Which task each named part of a model runs on. With no `tasks`, the script runs as it is."""

    tasks: dict[str, str] = {}  # by name
    chunks: dict[str, int] = {}  # by the name of a recurrent stack


class Trial(Struct, omit_defaults=True):
    """A start of the script that ends after a few steps."""

    number: int
    spread: dict[str, float] = {}  # Variables are spread over these tasks, in these proportions.
    step: str = ""  # the one that was measured

    @property
    def measures(self) -> bool:
        """Whether this trial traces its first steps op by op, and then probes the cluster."""
        return not self.step


# home: it needs the script's process. constant: TensorFlow folds it before the step runs.
Role = Literal["forward", "gradient", "variable", "home", "constant"]


class Node(Struct, array_like=True):
    """An op. It refers to other nodes by their indices in a list that is in topological order."""

    name: str
    type: str
    role: Role
    path: str  # its scopes as the user named them; a gradient has its forward op's, a variable its name too
    inputs: list[tuple[int, int]] = []  # a node, and which of its outputs
    sizes: list[int] = []  # of its outputs; of a variable, its value
    after: list[int] = []
    beside: list[int] = []  # the nodes that are colocated with it
    task: str = ""  # if it has one
    is_fixed: bool = False  # It cannot move any more.


class Link(Struct, array_like=True):
    """What sending a tensor costs, in microseconds."""

    ends: tuple[str, str]
    hop_us: float  # from a scalar's being ready to its use on the other task
    busy_us: float  # for each of many scalars at once
    us_per_mb: float


class Probe(Struct):
    speeds: dict[str, float]  # matrix products a second
    links: list[Link]  # one for each pair of hosts
    call_us: float  # of a step with no work
    crowding: float = 1  # how much longer a product takes while all tasks are at work


class Group(Struct):
    name: str
    task: str
    parameter_bytes: int


class Edge(Struct):
    """The traffic between two groups, which are given by their indices."""

    source: int
    destination: int
    bytes_per_step: int  # in both directions


class Layout(Struct):
    step: str
    groups: list[Group]
    edges: list[Edge]
    is_exact: bool  # If not, some sizes were estimated from the batch's rows.
