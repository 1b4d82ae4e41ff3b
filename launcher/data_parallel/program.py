"""A partitioned step as it travels to a worker, and as that worker runs it."""

import collections
import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from launcher.collectives import in_graph, on_devices
from launcher.internals import tensorflow as internals


class Source(enum.Enum):
    """Where a worker gets an argument of the step."""

    ROWS = "its rows of a tensor that is new at each step"
    FED = "all of a tensor that is new at each step"
    VARIABLE = "its copy of a variable"
    CONSTANT = "its copy of a tensor that the function has captured"
    LEAD = "nowhere: only the lead has it, as it has tables and iterators"


class Inputs(NamedTuple):
    """A step's arguments: some of the traced function's, and then what its prelude makes."""

    kept: list[int]
    sources: list[Source]
    batched: list[int]  # the arguments that are new at each step, and so may have rows

    def rows(self, arguments: Sequence[Any], workers: int) -> tuple[int, tuple[int, ...]]:
        """The batch's length, and the arguments of that length. A wrong choice would only cost time."""
        total, chosen = common_rows([arguments[at] for at in self.batched], workers)
        return total, tuple(self.batched[at] for at in chosen)


class Program(NamedTuple):
    name: str
    library: list[bytes]  # FunctionDefs, the step's own last
    sources: list[Source]
    dtypes: list[int]  # of the arguments
    outputs: int
    draws: int
    has_checks: bool  # An assertion may fail on one worker's rows, after the step's last message.


class Place(NamedTuple):
    """A worker's rows of a batch, and its rank. The fields are those of `resharding.PLACE`."""

    begin: int
    end: int
    total: int
    rank: int
    workers: int
    group: int = 0


class Loaded:
    """FunctionDefs that stay registered with TensorFlow while this object lives. It calls the last."""

    # A worker may be sent a function again while the collector has yet to free its earlier copy.
    _users: collections.Counter[str] = collections.Counter()

    def __init__(self, library: Sequence[bytes]) -> None:
        self._names: list[str] = []
        self._remove = internals.remove_function  # A module's names may be gone when the interpreter exits.
        for text in library:
            definition = internals.FunctionDef.FromString(text)
            self._users[name := definition.signature.name] += 1
            self._names.append(name)
            if self._users[name] == 1:
                internals.add_function(definition)
            self._outputs = len(definition.signature.output_arg)

    @property
    def name(self) -> str:
        return self._names[-1]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return internals.call_function(self.name, inputs, self._outputs)

    def __del__(self) -> None:
        for name in reversed(self._names):
            self._users[name] -= 1
            try:
                if not self._users[name]:
                    del self._users[name]
                    self._remove(name)
            except (TypeError, AttributeError):  # TensorFlow has been torn down.
                return


class Executable:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.draws = tf.constant(np.zeros(program.draws, np.int64))
        self._function = Loaded(program.library)
        self._has_sums, self._lowered = on_devices.has_sums(program.library), dict[object, Loaded]()
        self._place: tuple[Place | None, Any] = None, None

    def __call__(self, place: Place, arguments: Sequence[Any]) -> list[Any]:
        """Runs the program. An argument that only the lead has is None on the other workers."""
        if place != self._place[0]:
            self._place = place, tf.constant(place, tf.int32)
        pairs = zip(arguments, self.program.dtypes, strict=True)
        given = [_dummy(dtype) if each is None else each for each, dtype in pairs]
        function = self._function
        if self._has_sums and (sums := in_graph.on_devices()):
            if sums not in self._lowered:
                self._lowered[sums] = Loaded(sums.lowered(self.program.library))
            function = self._lowered[sums]
        *outputs, self.draws = function([self._place[1], self.draws, *given])
        return outputs


def common_rows(tensors: Sequence[Any], workers: int) -> tuple[int, list[int]]:
    """The length of axis 0 that covers the most elements, and the tensors that have it. 0 if too short."""
    shapes = [each.shape for each in tensors]
    elements: collections.Counter[int] = collections.Counter()
    for shape in shapes:
        elements[shape[0]] += shape.num_elements()
    total = max(elements, key=elements.__getitem__, default=0)
    if total < max(2, workers):  # Many ops fail on no rows, so such a batch is not shared.
        return 0, []
    return total, [at for at, shape in enumerate(shapes) if shape[0] == total]


def rows_of(tensor: Any, begin: int, end: int) -> Any:
    rest = tensor.shape.rank - 1
    start, size = np.array([begin, *[0] * rest], np.int32), np.array([end - begin, *[-1] * rest], np.int32)
    return tf.raw_ops.Slice(input=tensor, begin=start, size=size)


def bounds(total: int, workers: int) -> list[tuple[int, int]]:
    """Each worker's first row and the row after its last, in an even split."""
    return list(itertools.pairwise(total * rank // workers for rank in range(workers + 1)))


def _dummy(dtype: int) -> Any:
    if dtype == tf.resource.as_datatype_enum:
        return tf.raw_ops.AnonymousHashTable(key_dtype=tf.int64, value_dtype=tf.int64)
    return tf.raw_ops.OptionalNone() if dtype == tf.variant.as_datatype_enum else tf.zeros([], dtype)
