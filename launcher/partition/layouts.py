"""How a tensor of the traced step is spread over the workers, and what else the pass knows of it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from launcher.partition.graph import Function, Node, Tensor
from launcher.partition.sizes import Sizes


class Held(enum.Enum):
    WHOLE = "every worker has all of it"
    PARTIAL = "it is the sum of what the workers have"
    LEAD = "only the lead has it"


WHOLE, PARTIAL, LEAD = Held.WHOLE, Held.PARTIAL, Held.LEAD


class Split(NamedTuple):
    """The layout in which each worker has its own rows of an axis whose length is outer * rows * inner.

    [rows, time] flattened has `inner` time, and two batches end to end have `outer` 2. One of the two may be
    unknown. The pass relies on there being at least two rows, and at least one for each worker.
    """

    axis: int
    outer: int | None = 1
    inner: int | None = 1

    def at(self, axis: int) -> "Split":
        return self._replace(axis=axis)

    def common(self, other: "Split") -> "Split | None":
        """The Split that both agree on, if any. On equally long axes, they then pick the same positions."""
        outer, inner = (
            mine if mine == theirs else None for mine, theirs in zip(self[1:], other[1:], strict=True)
        )
        is_known = self.axis == other.axis and (outer, inner) != (None, None)
        return Split(self.axis, outer, inner) if is_known else None


Layout = Held | Split


@dataclass(eq=False)
class Value:
    """A traced tensor on a worker. For a list or an optional, all but `tensor` is about its elements."""

    tensor: Tensor
    layout: Layout
    sizes: Sizes | None  # of the whole tensor; None if even the rank is unknown
    known: Any = None  # for a small tensor of integers, an array of Sizes
    # Computes the whole with no message, as for noise or a constant, which are split only to save work.
    recompute: Callable[[], Tensor] | None = None
    depth: int = 0  # of the ops that `recompute` repeats
    blank: Callable[["Value"], Tensor] | None = None  # of an empty list: makes it for elements like these
    culprit: Node | None = None  # the op that made all workers repeat the work on its rows
    has_several_users: bool = False
    home: Function | None = None  # where its other layouts are made, if not in the function of `tensor`
    forms: dict[Layout, Tensor] = field(default_factory=dict)

    @property
    def split(self) -> Split | None:
        return self.layout if isinstance(self.layout, Split) else None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def shape(self) -> Sizes:
        """The sizes. If they are unknown it raises UnknownError, as `ints` does, and the rule declines."""
        if self.sizes is None:
            raise UnknownError
        return self.sizes

    @property
    def ints(self) -> list[int]:
        """Its elements, if they are known before the step runs."""
        if self.known is None or not all(isinstance(each, int) for each in self.known.flat):
            raise UnknownError
        return list(self.known.flat)

    def axes(self, rank: int) -> list[int]:
        """Its elements as axes, which may count from the end."""
        if not all(-rank <= axis < rank for axis in self.ints):
            raise UnknownError
        return [axis % rank for axis in self.ints]


class UnknownError(Exception):
    """Raised when a rule lacks something that it needs to know. Its op then gets whole inputs."""
