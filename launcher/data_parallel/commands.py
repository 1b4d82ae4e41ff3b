"""The lead's commands to the workers. They refer to programs, variables and tensors by number."""

from typing import Any, NamedTuple

from launcher.data_parallel.pipeline import Recipe
from launcher.data_parallel.program import Place, Program


class Update(NamedTuple):
    """The programs, variables and tensors that are new or have changed. The lead broadcasts it."""

    programs: dict[int, Program]
    variables: dict[int, tuple[Any, list[int | None] | None]]  # the value, and the shapes that it may have
    tensors: dict[int, Any]
    optimizer: tuple[dict[str, Any], str] | None  # with new programs: Grappler's options, and the JIT's


class Scatter(NamedTuple):
    """One worker's rows of a coming batch. With a `preparer` they are raw, and the worker prepares them."""

    number: int
    rows: list[Any]
    place: Place
    preparer: int | None
    recipe: Recipe | None  # of a preparer that is new


class Scattered(NamedTuple):
    """Stands for an argument that is a tensor of an earlier Scatter."""

    number: int
    at: int


class Run(NamedTuple):
    program: int
    arguments: list[Any]  # each a number, an array, a Scattered, or None for what only the lead has
    place: Place
    draws: Any
    settings: tuple[bool, bool]  # determinism, and TensorFloat-32
    freed: list[int]  # the numbers of objects that the worker may drop
    has_update: bool
    measures: bool  # The workers all-gather the timings of their earlier steps.


class Compare(NamedTuple):
    """Asks a worker to compare these variables with the lead's."""

    variables: list[int]


class Failure(NamedTuple):
    """Why a group ended. It goes through the key-value store, as JSON."""

    task: str = ""  # empty if a worker was lost
    code: int = 0  # of a `tf.errors.OpError`
    message: str = ""
