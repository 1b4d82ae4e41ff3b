"""A saved TF1 graph's forward ops, with its loops and functions inlined. It is read, and never run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_PASSING = (
    "Identity",
    "Enter",
    "RefEnter",
    "Switch",
    "RefSwitch",
    "NextIteration",
    "ReadVariableOp",
    "StopGradient",
)
_BLOCK_OUTPUTS = ("i", "cs", "f", "o", "ci", "co", "h")
_ALIASES = {
    "AddV2": "Add",
    "BiasAdd": "Add",
    "SelectV2": "Select",
    "VariableV2": "Variable",
    "VarHandleOp": "Variable",
}
_GRADIENTS = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")


class Tensor(NamedTuple):
    op: "Op"
    number: int = 0


@dataclass(eq=False)
class Op:
    name: str
    type: str
    attr: Any = None
    given: list[Tensor] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        return list(map(_source, self.given))

    def other_input(self, tensor: Tensor) -> Tensor:
        return self.inputs[self.inputs[0] == tensor]


class Graph:
    """The graph, seen through identities and other ops that only pass a value on. Dropout counts as off."""

    def __init__(self, meta_graph: Any) -> None:
        self._functions = {each.signature.name: each for each in meta_graph.graph_def.library.function}
        self._trainable = meta_graph.collection_def["trainable_variables"].bytes_list.value
        self._ops: list[Op] = []
        self._add(meta_graph.graph_def.node, {})
        self._variables = {op.name: Tensor(op) for op in self._ops if op.type == "Variable"}
        self._users: dict[Tensor, list[Op]] = defaultdict(list)
        for op in self._ops:
            for tensor in set(op.inputs) if _passed_on(op) is None else ():
                self._users[tensor].append(op)

    def variable(self, name: str) -> Tensor | None:
        return self._variables.get(name)

    def is_trainable(self, variable: Op) -> bool:
        return any(f"{variable.name}:0".encode() in each for each in self._trainable)

    def users(self, tensor: Tensor | None) -> list[Op]:
        return self._users.get(tensor, []) if tensor else []

    def _add(self, nodes: Any, arguments: dict[str, Op]) -> Callable[[str], Tensor]:
        nodes = [node for node in nodes if not _GRADIENTS.search(node.name)]
        ops = arguments | {
            node.name: Op(node.name, _ALIASES.get(node.op, node.op), node.attr) for node in nodes
        }

        def tensor(reference: str) -> Tensor:
            name, *parts = reference.split(":")
            op = ops.get(name) or Op(name, "Unknown")
            is_block = "LSTM" in op.type and len(parts) == 2 and parts[0] in _BLOCK_OUTPUTS
            return Tensor(op, _BLOCK_OUTPUTS.index(parts[0]) if is_block else int(parts[-1]) if parts else 0)

        for node in nodes:
            ops[node.name].given = [tensor(each) for each in node.input if not each.startswith("^")]
        for node in nodes:
            self._ops.append(op := ops[node.name])
            for function, given in self._callees(op):
                self._call(function, given, is_loop="While" in op.type)
        return tensor

    def _callees(self, op: Op) -> Iterator[tuple[Any, list[Tensor]]]:
        for key, skipped in (("body", 0), ("f", 0), ("then_branch", 1), ("else_branch", 1)):
            if key in op.attr and op.attr[key].func.name in self._functions:
                yield self._functions[op.attr[key].func.name], op.given[skipped:]

    def _call(self, function: Any, given: list[Tensor], is_loop: bool) -> None:
        """Inlines a function. A loop variable becomes a Merge of its first and next value, as in TF1."""
        names = [each.name for each in function.signature.input_arg]
        arguments = {
            name: Op(name, "Identity", given=[each]) for name, each in zip(names, given, strict=False)
        }
        tensor = self._add(function.node_def, arguments)
        for argument, result in zip(
            arguments.values(), function.signature.output_arg if is_loop else (), strict=False
        ):
            if _source(following := tensor(function.ret[result.name])) != _source(argument.given[0]):
                argument.type, argument.given = "Merge", [*argument.given, following]
                self._ops.append(argument)


def _source(tensor: Tensor) -> Tensor:
    while (earlier := _passed_on(tensor.op)) is not None:
        tensor = earlier
    return tensor


def _passed_on(op: Op) -> Tensor | None:
    if op.type in _PASSING and op.given:
        return op.given[0]
    if op.type in ("Mul", "RealDiv", "Select") and re.search(r"(^|/)dropout(_\d+)?/[^/]+$", op.name):
        return op.given[op.type == "Select"]
    is_variational = op.type == "Mul" and [each.op.type for each in op.given] == ["RealDiv", "Floor"]
    return op.given[0].op.given[0] if is_variational else None
