"""Converting TensorFlow's graphs into the nodes that `placement/` works on."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from launcher.internals import graphs
from launcher.placement.names import with_own
from launcher.records.op_names import is_gradient
from launcher.records.placement import HOME, Node, Role
from launcher.task.placing import scopes
from launcher.task.tracing import cost
from launcher.task.tracing.step_stats import task_of

# They call Python, read input, or use the files or the terminal of the script's host.
_NEEDS_HOME = re.compile(
    r"PyFunc|Dataset|Iterator|^Optional|Queue|Reader|^(Save|Restore|MergeV2Check|Print|ReadFile|WriteFile)"
    r"|^MatchingFiles|Summary(Writer|FileWriter)|^Write\w*Summary|^InitializeTableFromText|^Sharded"
)
_VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_CALLS = re.compile(r"PartitionedCall$|^(Stateless)?(While|If|Case)$")
_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
_PASSES_ON = ("ReadVariableOp", "Identity", "Cast", "Enter", "Switch")
_UPKEEP = re.compile(r"Assign|Initialized|^Save")


class Captured(NamedTuple):
    """An eager variable, as a function's graph captures it."""

    path: str
    size: int
    task: str
    leader: int  # the same for a variable and its optimiser's state


class Description:
    """A graph's nodes. `rows` stands in for an open dimension, unless `known` has the tensor's size."""

    def __init__(self, rows: int = 32, known: Mapping[str, int] | None = None) -> None:
        self.nodes: list[Node] = []
        self.ops: list[Any] = []
        self.is_exact = True
        self._rows, self._known = rows, known or {}
        self._tensors: dict[tuple[Any, int], tuple[int, int]] = {}
        self._leaders: dict[int, int] = {}

    def add_session(self, graph: Any, ops: Iterable[Any]) -> None:
        names = [op.name for op in graph.get_operations() if op.type in _VARIABLES]
        holders = {name.rsplit("/", depth)[0] for name in names for depth in range(1, name.count("/") + 1)}
        path = scopes.in_session(holders)
        self._add(sorted(ops, key=graphs.op_number), path, lambda op: None)
        for op, node in zip(self.ops, self.nodes, strict=True):
            if op.type in _VARIABLES:
                shape, dtype = op.get_attr("shape"), op.get_attr("dtype")
                node.role = "variable"
                node.sizes = [math.prod(max(1, dim.size) for dim in shape.dim) * _width(dtype)]
                node.path = op.name if "/" in op.name else with_own(path(_first_use(op)), op.name)

    def add_function(self, graph: Any, held: Callable[[Any], Captured | None], inlines: bool = False) -> None:
        """Adds a function's ops. `held` describes the variable behind an eager handle.

        With `inlines`, a call that lies outside any scope is replaced by the ops that it calls.
        """
        captured = {
            inner.op: _source(outer) for outer, inner in graph.captures if inner.dtype.name == "resource"
        }

        def replace(op: Any) -> bool | None:
            if (handle := captured.get(op)) is not None and (op, 0) not in self._tensors:
                self._add_captured(op, held(handle))
                return True
            if inlines and op.type.endswith(("PartitionedCall", "While")) and "/" not in op.name:
                return self._inline(op, held)
            return (op, 0) in self._tensors

        self._add(graph.get_operations(), scopes.in_function(graph), replace)

    def _inline(self, op: Any, held: Callable[[Any], Captured | None]) -> bool:
        inner = cost.inner_graphs(op)[-1]
        is_opaque = not getattr(inner, "inputs", None) or cost.is_compiled(op)
        if is_opaque or (op.type.endswith("While") and not _trains(inner)):
            return False
        for own, given in zip(inner.inputs, op.inputs, strict=False):
            if found := self._tensors.get((given.op, given.value_index)):
                self._tensors[own.op, 0] = found
        self.add_function(inner, held, inlines=True)
        for at, output in enumerate(inner.outputs):
            if found := self._tensors.get((output.op, output.value_index)):
                self._tensors[op, at] = found
        for own in inner.get_operations():  # It may be called again.
            for at in range(len(own.outputs)):
                self._tensors.pop((own, at), None)
        return True

    def _add_captured(self, op: Any, held: Captured | None) -> None:
        """Adds a captured variable. Any other resource, such as a table, stays in the script's process."""
        at = len(self.nodes)
        node = Node(op.name, op.type, "home", "", sizes=[0])
        if held:
            node = Node(
                op.name, op.type, "variable", held.path, [], [held.size], [], [], held.task, is_fixed=True
            )
            node.beside = [self._leaders.setdefault(held.leader, at)]
        self._append(op, node)

    def _add(
        self, ops: Iterable[Any], path: Callable[[str], str], replace: Callable[[Any], bool | None]
    ) -> None:
        places: dict[str, int] = {}
        colocated: list[tuple[Node, list[bytes]]] = []
        for op in ops:
            if replace(op):
                places |= {op.name: self._tensors[op, 0][0]} if op.type == "Placeholder" else {}
                continue
            given = [(each, self._tensors.get((each.op, each.value_index))) for each in op.inputs]
            inputs = [found for _, found in given if found]  # A loop of TensorFlow 1 refers ahead.
            node = Node(op.name, op.type, self._role(op, inputs), path(scopes.of_op(op.name)), inputs)
            node.sizes = [self._size(each, inputs) for each in op.outputs]
            node.after = [places[each.name] for each in op.control_inputs if each.name in places]
            node.task = task_of(op.device, HOME) if "/job:" in op.device else ""
            if not _CALLS.search(op.type):
                node.beside = [
                    found[0]
                    for (tensor, found), is_variable in zip(given, graphs.takes_variables(op), strict=True)
                    if found and is_variable and not _CALLS.search(tensor.op.type)
                ]
            colocated.append((node, op.colocation_groups()))
            places[op.name] = len(self.nodes)
            self._append(op, node)
        for node, groups in colocated:
            names = (each.decode().removeprefix("loc:@") for each in groups)
            node.beside += [places[name] for name in names if name != node.name and name in places]

    def _append(self, op: Any, node: Node) -> None:
        self._tensors |= {(op, at): (len(self.nodes), at) for at in range(len(node.sizes))}
        self.nodes.append(node)
        self.ops.append(op)

    def _role(self, op: Any, inputs: list[tuple[int, int]]) -> Role:
        if _NEEDS_HOME.search(op.type):
            return "home"
        is_known_shape = op.type in _SHAPES and all(each.shape.is_fully_defined() for each in op.inputs)
        has_constant_inputs = inputs and all(self.nodes[at].role == "constant" for at, _ in inputs)
        is_folded = has_constant_inputs and not graphs.is_stateful(op) and all(map(_is_small, op.outputs))
        if op.type == "Const" or is_known_shape or is_folded:
            return "constant"
        return "gradient" if is_gradient(op.name) else "forward"

    def _size(self, tensor: Any, inputs: list[tuple[int, int]]) -> int:
        dims = tensor.shape.as_list() if tensor.shape.rank is not None else [None, None]
        width = _width(tensor.dtype)
        if None not in dims:
            return int(math.prod(each or 0 for each in dims)) * width
        if tensor.name in self._known:
            return self._known[tensor.name]
        self.is_exact &= not tensor.dtype.is_floating
        if dims.count(None) > 1 and tensor.dtype.is_floating and inputs:
            return max(self.nodes[at].sizes[output] for at, output in inputs)
        is_shape = dims == [None] and tensor.dtype.name == "int32" and bool(inputs)
        return int(math.prod(filter(None, dims))) * width * (1 if is_shape else self._rows)


def _is_small(tensor: Any) -> bool:
    return (tensor.shape.num_elements() or 0) < 1 << 16


def _width(dtype: Any) -> int:
    return int(dtype.size) if dtype.is_numeric or dtype.is_bool else 8


def _source(tensor: Any) -> Any:
    """The eager handle behind a capture, through the graphs in between."""
    while tensor is not None and not graphs.is_eager(tensor):
        captures = getattr(tensor.graph, "captures", ())
        tensor = next((outer for outer, inner in captures if inner is tensor), None)
    return tensor


def _trains(graph: Any) -> bool:
    ops = graph.get_operations()
    return any(
        is_gradient(op.name) or (op.type.endswith("PartitionedCall") and _trains(cost.inner_graphs(op)[0]))
        for op in ops
    )


def _first_use(variable: Any) -> str:
    """The scope of the first op that computes with the variable."""
    pending, users = [variable], []
    while pending:
        for user in (each for output in pending.pop().outputs for each in output.consumers()):
            if user.type in _PASSES_ON:
                pending.append(user)
            elif not _UPKEEP.search(user.type):
                users.append(user)
    return scopes.of_op(min(users, key=graphs.op_number).name) if users else ""
