"""The lead's record of what the workers hold, and of which variables Python has written since.

TensorFlow copies a variable's buffer before a write whenever another tensor shares it. So the lead holds
such a tensor between steps, and a variable has changed if it has moved to another address.
"""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from launcher.data_parallel.commands import Update
from launcher.data_parallel.program import Source
from launcher.data_parallel.step import Step, Variant
from launcher.internals import tensorflow as internals

_MODELS_KEPT = 5  # A script may never free a model, as when it keeps every trial's.
_numbers = itertools.count()


@dataclass(slots=True)
class _Copy:
    number: int
    reference: Any
    model: int = 0  # the count of models at its last use
    alias: Any = None  # of a variable's buffer, as the workers have it
    address: int | None = -1


class Replicas:
    def __init__(self) -> None:
        self.freed: list[int] = []  # the numbers of the copies that the workers have yet to drop
        self._copies: dict[int, _Copy] = {}  # by the id of the lead's object
        self._dead: collections.deque[int] = collections.deque()
        self._models = 0
        self._steps: weakref.WeakKeyDictionary[Step, tuple[_Reader, _Reader]] = weakref.WeakKeyDictionary()

    def note_new_model(self) -> None:
        """Counts a new model, and frees the copies that none of the last few models has used."""
        self._models += 1
        self._forget([key for key, copy in self._copies.items() if copy.model <= self._models - _MODELS_KEPT])

    def has(self, own: object) -> bool:
        return id(own) in self._copies and self._copies[id(own)].reference() is own

    def number(self, own: object) -> int:
        return self._copies[id(own)].number

    def update(self, step: Step, variant: Variant, arguments: list[Any]) -> tuple[Update | None, list[Any]]:
        """What the workers lack for this step, and the numbers of the arguments that they keep."""
        update, held = Update({}, {}, {}, None), [None] * len(arguments)
        if self.add(variant.own):
            options = tf.config.optimizer.get_experimental_options(), tf.config.optimizer.get_jit()
            update = Update({self.number(variant.own): variant.others}, {}, {}, options)
        for at, source in enumerate(step.inputs.sources):
            if source is Source.VARIABLE or source is Source.CONSTANT:
                own = step.variables.get(at, arguments[at])
                if self.add(own) and source is Source.CONSTANT:
                    update.tensors[self.number(own)] = internals.view(own)
                held[at] = self.number(own)  # type: ignore[call-overload]
        for variable in self._changed(step):
            # An eager gather makes every later read a copy, which would look like a change.
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
            self._hold(_Reader([variable]))
            copy = self._copies[id(variable)]
            shape = None if variable.shape.rank is None else variable.shape.as_list()
            update.variables[copy.number] = internals.view(copy.alias), shape
        return update if any(update) else None, held

    @contextlib.contextmanager
    def stepping(self, step: Step, restored: Collection[int]) -> Iterator[None]:
        """Wraps a step. If it fails, the `restored` variables get their values back, which costs a copy."""
        for at, variable in step.variables.items():
            if at not in step.read_only and at not in restored:
                self._copies[id(variable)].alias = None
        try:
            yield
        except tf.errors.OpError:
            for variable in (step.variables[at] for at in restored):
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=self._copies[id(variable)].alias)
            raise
        for at in step.sparse:
            tf.raw_ops.DisableCopyOnRead(resource=step.variables[at].handle)
        self._hold(self._readers(step)[1])

    def add(self, own: object) -> bool:
        """Numbers an object, and returns whether it is new. The workers keep a copy while it lives."""
        while self._dead:  # First, since a new object may have the id of a dead one.
            self._forget([self._dead.popleft()])
        if is_new := (key := id(own)) not in self._copies:
            dead = self._dead
            self._copies[key] = _Copy(next(_numbers), weakref.ref(own, lambda _: dead.append(key)))
        self._copies[key].model = self._models
        return is_new

    def _forget(self, keys: Iterable[int]) -> None:
        self.freed += [copy.number for key in keys if (copy := self._copies.pop(key, None))]

    def _changed(self, step: Step) -> list[Any]:
        found = self._readers(step)[0].read()
        return [each for each, now in found if internals.address(now) != self._copies[id(each)].address]

    def _hold(self, reader: "_Reader") -> None:
        for variable, alias in reader.read():
            copy = self._copies[id(variable)]
            copy.alias, copy.address = alias, internals.address(alias)

    def _readers(self, step: Step) -> tuple["_Reader", "_Reader"]:
        """A reader of all the step's variables, and one of those that it may write."""
        if step not in self._steps:
            written = (each for at, each in step.variables.items() if at not in step.read_only)
            self._steps[step] = _Reader(step.variables.values()), _Reader(written)
        return self._steps[step]


class _Reader:
    """Reads variables with one op for each device. The workers wait for this at every step."""

    def __init__(self, variables: Iterable[Any]) -> None:
        by_device = collections.defaultdict(list)
        for each in variables:
            by_device[each.device].append(each)
        self._groups = [
            (group, [each.handle for each in group], [each.dtype.as_datatype_enum for each in group])
            for group in by_device.values()
        ]

    def read(self) -> Iterator[tuple[Any, Any]]:
        for variables, handles, dtypes in self._groups:
            yield from zip(variables, internals.read_variables(handles, dtypes), strict=True)
