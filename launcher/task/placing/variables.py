"""Moving eager variables to their tasks.

A variable is made where the script makes it, so it starts with the same values, and then moves. It can move
until a graph or a tape has its handle, and only that first use tells in which layers it lies.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.internals import graphs, table, variables
from launcher.internals.hooks import Function
from launcher.internals.variables import handle_of
from launcher.placement.names import with_own
from launcher.records.placement import HOME, REST
from launcher.task.placing import scopes
from launcher.task.placing.describing import Captured
from launcher.task.placing.placer import Placer
from launcher.task.tracing.step_stats import task_of

HOME_DEVICE = "/job:localhost/replica:0/task:0"


@dataclass(eq=False)
class _Record:
    variable: "weakref.ref[Any]"
    path: str
    size: int
    leader: "_Record | None"  # for an optimiser's state, the weight that it belongs to
    chosen: str | None  # the task from the script's own device, or from `Placer.spread`
    is_pinned: bool = False


class _Now(threading.local):
    leader: Any = None
    is_input = False  # A tf.data function is being traced.
    is_moving = False
    task = ""  # of the script's innermost `tf.device`, which TensorFlow sets aside to read a variable


now = _Now()


class Variables:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._records: dict[int, _Record] = {}  # by the id of the handle
        self._unnamed = itertools.count()

    def install(self) -> None:
        import tensorflow as tf

        is_recording = table.IS_RECORDING.get()

        @table.MAKE_VARIABLE.around
        @table.MAKE_LIFTED_VARIABLE.around
        def make(original: Function, variable: Any, *args: Any, **kwargs: Any) -> None:
            original(variable, *args, **kwargs)
            if variables.is_movable(variable):
                self._add(variable)

        @table.COLOCATE_VARIABLES.around
        @contextlib.contextmanager
        def follow(original: Function, extended: Any, leader: Any) -> Iterator[None]:
            before, now.leader = now.leader, leader
            try:
                with contextlib.nullcontext() if self._record(leader) else original(extended, leader):
                    yield
            finally:
                now.leader = before

        @table.GRAPH_DEVICE.around
        @contextlib.contextmanager
        def device(original: Function, graph: Any, name: Any) -> Iterator[None]:
            before, now.task = now.task, (isinstance(name, str) and task_of(name, "")) or now.task
            try:
                with original(graph, name):
                    yield
            finally:
                now.task = before

        def handle(variable: Any) -> Any:
            found = self._records.get(id(handle_of(variable)))
            if found and not (found.is_pinned or now.is_moving):
                graph = tf.compat.v1.get_default_graph()
                if (graph.building_function or is_recording()) and not graphs.is_scratch(graph):
                    self._pin(found, graph)
            return handle_of(variable)

        table.VARIABLE_HANDLE.replace(property(handle))

    def install_for_keras(self) -> None:
        @table.INITIALIZE_KERAS_VARIABLE.around
        def initialize(original: Function, variable: Any, value: Any) -> None:
            """Takes the path from Keras, which makes many variables after their scope has ended."""
            original(variable, value)
            found = self._record(variables.inside_keras(variable))
            if found and not (found.is_pinned or found.leader):
                found.path = variable.path
                self._move(found, self._placer.named(found.path))

    def held(self, handle: Any) -> Captured | None:
        if not (found := self._records.get(id(handle))):
            return None
        leader = found.leader or found
        return Captured(leader.path, found.size, task_of(handle.device, HOME), id(leader))

    def freeze(self, handle: Any) -> None:
        if found := self._records.get(id(handle)):
            found.is_pinned = True

    def _record(self, variable: Any) -> _Record | None:
        return self._records.get(id(handle_of(variable))) if variables.has_handle(variable) else None

    def _add(self, variable: Any) -> None:
        name = variable.name.removesuffix(":0")
        if name.rpartition("/")[2] == "Variable" and (number := next(self._unnamed)):
            name = f"{name}_{number}"
        width = variable.dtype.size if variable.dtype.is_numeric else 8
        size = (variable.shape.num_elements() or 0) * width
        own = task_of(handle_of(variable).device, "") if self._placer.keeps_devices else None
        leader = self._record(now.leader)
        found = _Record(
            weakref.ref(variable, self._forget), name, size, leader and (leader.leader or leader), own
        )
        found.chosen = found.chosen or (None if leader else self._placer.spread(size))
        self._records[id(handle_of(variable))] = found
        self._move(found, self._task_of(leader) if leader else self._placer.named(name) or found.chosen)

    def _forget(self, gone: "weakref.ref[Any]") -> None:
        for key in [key for key, found in list(self._records.items()) if found.variable is gone]:
            del self._records[key]

    def _task_of(self, found: _Record) -> str | None:
        return None if (variable := found.variable()) is None else task_of(handle_of(variable).device, HOME)

    def _pin(self, found: _Record, graph: Any) -> None:
        import tensorflow as tf

        placer, found.is_pinned = self._placer, True
        if (variable := found.variable()) is None or graphs.is_captured(handle_of(variable), graph):
            return
        if now.is_input:
            return self._move(found, HOME)
        if found.leader:
            if not found.leader.is_pinned:
                self._pin(found.leader, graph)
            return self._move(found, self._task_of(found.leader))
        scope = tf.get_current_name_scope()
        found.path = with_own(scopes.in_function(graph)(scope), found.path)
        around_it = now.task if placer.keeps_devices else None
        self._move(found, placer.named(found.path) or found.chosen or around_it or placer.task_of(REST))

    def _move(self, found: _Record, task: str | None) -> None:
        import tensorflow as tf

        variable = found.variable()
        if variable is None or not task or task == self._task_of(found):
            return
        old, now.is_moving = handle_of(variable), True
        try:
            with tf.init_scope(), tf.device(None), tf.device(HOME_DEVICE if task == HOME else task):
                variables.move_here(variable)
        finally:
            now.is_moving = False
        self._records[id(handle_of(variable))] = self._records.pop(id(old))
