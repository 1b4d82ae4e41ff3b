"""Ops in the user's terms: which layer, which pass, and which line."""

import re
from collections import Counter
from typing import Literal, NamedTuple

from launcher.records.events import Graph, Variable
from launcher.records.op_names import as_built, is_gradient, kin, scopes

Pass = Literal["forward", "backward", "update"]
OPTIMISER = "(optimiser)"


class Part(NamedTuple):
    layer: str
    way: Pass

    def __str__(self) -> str:
        return f"{self.layer} {self.way}"


class Layers:
    def __init__(self, graph: Graph | None) -> None:
        self._graph = graph or Graph(0, {}, {}, {}, [], {})
        self.variables = self._graph.variables
        held = {path for each in self.variables if (path := scopes(each.user))}
        # The scope of a whole model says nothing, so its layers are the scopes inside it.
        shared: tuple[str, ...] = ()
        while len(tops := {path[: len(shared) + 1] for path in held if len(path) > len(shared)}) == 1:
            (shared,) = tops
        self._model = shared if len(tops) > 1 else shared[:-1]
        self._names = {scope: name for each in self.variables for scope, name in _true_names(each)}
        self._holders = {scope for path in held for scope in path}
        self._ops = {*self._graph.inputs, *self._graph.scope_like_ops}
        self._parts: dict[str, Part | None] = {}

    def part(self, op_name: str) -> Part | None:
        if op_name not in self._parts:
            self._parts[op_name] = self._find_part(op_name)
        return self._parts[op_name]

    def source(self, op_name: str) -> str | None:
        return next((line for name in kin(op_name) if (line := self._graph.sources.get(name))), None)

    def parameter_bytes(self) -> Counter[tuple[str, str]]:
        """The bytes of the variables, by layer and task."""
        sizes: Counter[tuple[str, str]] = Counter()
        for each in self.variables:
            if layer := self._layer(each.user):
                sizes[layer, each.task] += each.bytes
        return sizes

    def _find_part(self, name: str) -> Part | None:
        if not is_gradient(name):
            updates = self._graph.updates
            if (position := updates.get(name, updates.get(as_built(name)))) is not None:
                layer = self._layer(self.variables[position].user) if position >= 0 else ""
                return Part(layer or OPTIMISER, "update")
        layer = self._layer(name)
        return Part(layer, "backward" if is_gradient(name) else "forward") if layer else None

    def _layer(self, op_name: str) -> str:
        path, depth = scopes(op_name), len(self._model)
        path = path[: depth + 1] if len(path) > depth and path[:depth] == self._model else path[:1]
        scope = "".join(path[-1:])
        # Helpers and gradients are named after an op, as if it were a scope.
        is_op = "/".join(path) in self._ops and scope not in self._holders
        return "" if is_op else self._names.get(scope, scope)


def _true_names(variable: Variable) -> list[tuple[str, str]]:
    """Maps scopes to layers' names. Earlier Keras has the scope dense_1 for dense, as its variables show."""
    parts = variable.name.split("/")[:-1]
    return [
        (scope, name)
        for scope in scopes(variable.user)
        if scope not in parts and (name := re.sub(r"_\d+$", "", scope)) in parts
    ]
