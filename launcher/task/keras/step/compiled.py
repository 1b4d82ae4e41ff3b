"""A model's `train_step` or `test_step` as a function of the whole batch, of which it takes some rows.

Needs `ConcreteFunction._call_flat`.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from launcher.task import hooks
from launcher.task.keras import batches
from launcher.task.keras.flavours import Flavour
from launcher.task.keras.step import fusing, gradients, inlining, losses, metrics, noise, replicas
from launcher.task.keras.step.shared import SharedStep, Weights
from launcher.task.keras.step.variables import Writes
from launcher.task.workers.group import Group

hooks.need(ConcreteFunction, "_call_flat")


class Part(NamedTuple):
    """A worker's rows of a batch."""

    batch: Any
    start: int
    stop: int
    total: int  # the rows of all workers together
    is_present: bool = True
    is_divisible: bool = True


class CompiledStep:
    def __init__(
        self, group: Group, flavour: Flavour, model: Any, name: str, warn: Callable[[str], None]
    ) -> None:
        self._group, self._flavour, self._model, self._name, self._warn = group, flavour, model, name, warn
        self._step = getattr(model, name)
        self._graphs: dict[str, Any] = {}
        self.is_built = self._needs_fixed_rows = False
        self.function = self._compile()

    def build(self, part: Part, note: list[int], knows_rows: bool) -> None:
        """Make the variables that the first call would, so that they can be made alike before it."""
        self.is_built = True
        if self._model.run_eagerly:
            return
        try:
            self.function.get_concrete_function(*self._arguments(part, note, knows_rows))
        except Exception:
            if self._needs_fixed_rows or not part.is_divisible:
                raise
            self._needs_fixed_rows = True  # It may use `x.shape[0]`. Any other error comes again.
        else:
            return
        self.function = self._compile()
        self.build(part, note, knows_rows)

    def __call__(self, part: Part, note: list[int], knows_rows: bool) -> tuple[Any, Any]:
        """The logs, and a table of each worker's `note`: whole numbers below 2**24."""
        batch, numbers, *settings = arguments = self._arguments(part, note, knows_rows)
        if self._model.run_eagerly:
            logs, table = self.function(*arguments)
        else:
            # Finding the graph as tf.function does would be a tenth of a small step.
            tensors = batches.tensors(batch)
            kinds = (
                tf.nest.map_structure(type, batch),
                [(each.shape.as_list(), each.dtype) for each in tensors],
            )
            graph = self._graphs.get(key := repr((kinds, settings)))
            graph = graph or self._graphs.setdefault(key, self.function.get_concrete_function(*arguments))
            logs, table = graph._call_flat([*tensors, numbers], graph.captured_inputs)
        return logs, table.numpy().astype(np.int64)

    def _arguments(self, part: Part, note: list[int], knows_rows: bool) -> tuple[Any, ...]:
        numbers = tf.constant(np.array([part.start, part.stop, part.total, part.is_present, *note], np.int32))
        fixed = (part.start, part.stop) if self._needs_fixed_rows or self._model.run_eagerly else None
        return part.batch, numbers, fixed, part.is_divisible, knows_rows

    def _compile(self) -> Any:
        def shared_step(*arguments: Any) -> Any:
            return self._run(*arguments)

        if self._model.run_eagerly:
            return shared_step
        return tf.function(shared_step, autograph=False, reduce_retracing=not self._needs_fixed_rows)

    def _run(
        self, batch: Any, numbers: Any, fixed: Any, is_divisible: bool, knows_rows: bool
    ) -> tuple[Any, Any]:
        group, flavour, model = self._group, self._flavour, self._model
        start, stop, total, presence = tf.unstack(numbers[:4])
        own_row = tf.one_hot(group.rank, group.size)[:, None] * tf.cast(numbers[4:], tf.float32)
        if not is_divisible:
            return self._step(batch), group.sum(own_row, "notes")
        weights = Weights(
            tf.cast(presence * (stop - start) / total, tf.float32), tf.cast(presence, tf.float32)
        )
        rows = batches.rows_of(batch, *(fixed or (start, stop)))
        step = SharedStep(group, self._name, weights, rows, fixed is None, self._warn)
        tables: list[Any] = []
        step.messages.add([own_row], tables.extend)
        with hooks.temporary(), self._alike_from_birth():
            known_rows = batches.fixed_rows(batch) if knows_rows else None
            metrics.install(step, flavour, model, Writes(step), known_rows)
            gradients.install(step, flavour, model)
            losses.install(step, flavour, model)
            noise.install(step, flavour)
            replicas.install(step)
            inlining.install(step)
            fusing.install(flavour)
            logs = self._step(rows)
            flat = tf.nest.flatten(logs)
            if step.graph or not flavour.is_own(self._step):
                _average(step, flat)
            step.settle()
        return tf.nest.pack_sequence_as(logs, flat), tables[0]

    def _alike_from_birth(self) -> contextlib.AbstractContextManager[Any]:
        """An eager step cannot be built first, so a variable that it makes gets the lead's value at once."""

        def create(next_creator: hooks.Function, **options: Any) -> Any:
            variable = next_creator(**options)
            value = self._group.leads(variable.numpy())
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.constant(value, variable.dtype))
            return variable

        return tf.variable_creator_scope(create) if self._model.run_eagerly else contextlib.nullcontext()


def _average(step: SharedStep, logs: list[Any]) -> None:
    """For what a custom step returns of its own, such as its loss."""
    own = [
        at
        for at, value in enumerate(logs)
        if isinstance(value, tf.Tensor)
        and value.dtype.is_numeric
        and step.is_local(value)
        and not step.has_rows(value)
    ]

    def deliver(sums: list[Any]) -> None:
        for at, total in zip(own, sums, strict=True):
            logs[at] = tf.cast(total if logs[at].dtype.is_floating else tf.round(total), logs[at].dtype)

    step.messages.add([step.part(logs[at]) for at in own], deliver)
