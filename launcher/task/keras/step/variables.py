"""State that a step writes, such as BatchNormalization's moving averages, stays the same on all workers.

Needs the class `BaseResourceVariable`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from launcher.task import hooks
from launcher.task.hooks import Function
from launcher.task.keras.step.shared import SharedStep, weighted

_WRITES = ("assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub", "scatter_update")
_WRITES_BY_ELEMENT = ("scatter_nd_add", "scatter_nd_sub", "scatter_nd_update")
Before = dict[int, tuple[Any, Any]]  # by id: a variable, and its value before the first write


class Writes:
    def __init__(self, step: SharedStep) -> None:
        self._step = step
        self._state: Before = {}
        self._watched: Before | None = None
        step.before_sending.append(self._average_state)
        for name in (*_WRITES, *_WRITES_BY_ELEMENT):
            for owner in hooks.overriders((BaseResourceVariable,), name):
                step.around(owner, name)(self._write)

    @contextlib.contextmanager
    def summed(self, weight: Any) -> Iterator[None]:
        """What the block adds to variables is taken back, and added from all workers on settling."""
        written: Before = {}
        self._watched = written
        try:
            yield
        finally:
            self._watched = None
        self._share(written, weight)

    @property
    def is_summing(self) -> bool:
        return self._watched is not None

    def _write(self, original: Function, variable: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._step
        if self._watched is not None:
            if id(variable) not in self._watched:
                self._watched[id(variable)] = variable, _copy(variable)
        elif id(variable) not in self._state and variable.dtype.is_floating and step.is_local([args, kwargs]):
            with step.graph.as_default() if step.graph else contextlib.nullcontext():
                self._state[id(variable)] = variable, _copy(variable)
        return original(variable, *args, **kwargs)

    def _average_state(self) -> None:
        state, self._state = self._state, {}
        self._share(state, self._step.share, take_back=False)

    def _share(self, written: Before, weight: Any, take_back: bool = True) -> None:
        step, pairs = self._step, list(written.values())
        changes = [weighted(variable - before, weight) for variable, before in pairs]

        def add(sums: list[Any]) -> None:
            for (variable, before), total in zip(pairs, sums, strict=True):
                variable.assign((variable if take_back else before) + total)

        with step.aside():
            for variable, before in pairs if take_back else ():
                variable.assign(before)
            if step.is_at_top:
                step.messages.add(changes, add)
            else:
                add(step.messages.sum(changes))


def _copy(variable: Any) -> Any:
    return tf.identity(variable.read_value())


hooks.need(BaseResourceVariable, *_WRITES, *_WRITES_BY_ELEMENT)
