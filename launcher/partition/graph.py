"""A light form of TensorFlow's graphs. Building its own ops in Python would take ten times as long."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.internals.tensorflow import AttrValue, op_def

Shape = tuple[int | None, ...] | None
ARGUMENT = "_Arg"
_numbers = itertools.count()


class UnsupportedError(Exception):
    """The graph cannot be partitioned, so it has to run in one process."""


class Tensor:
    __slots__ = ("dtype", "index", "node", "shape")

    def __init__(self, node: "Node", index: int, dtype: Any, shape: Shape = None) -> None:
        self.node, self.index, self.dtype, self.shape = node, index, dtype, shape

    @property
    def is_numeric(self) -> bool:
        return _is_numeric(self.dtype.as_datatype_enum)


@functools.cache
def _is_numeric(code: int) -> bool:
    dtype = tf.as_dtype(code)
    return dtype not in (tf.string, tf.variant, tf.resource) and not dtype.is_quantized


class Node:
    def __init__(
        self,
        function: "Function",
        name: str,
        kind: str,
        inputs: list[Tensor],
        dtypes: Iterable[Any],
        attrs: Mapping[str, Any],
        controls: Iterable["Node"] = (),
    ) -> None:
        self.function, self.name, self.kind, self.inputs, self.attrs = function, name, kind, inputs, attrs
        self.controls = list(controls)
        self.outputs = [Tensor(self, index, dtype) for index, dtype in enumerate(dtypes)]
        self.number: float = next(_numbers)  # higher than those of its inputs
        self.called: dict[str, list[Function]] = {}  # by attribute
        self.device = ""
        self.origin: Any = None  # the traced op
        self.is_lead_only = False

    def __repr__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def functions(self) -> list["Function"]:
        return [function for functions in self.called.values() for function in functions]

    @property
    def is_stateful(self) -> bool:
        if self.called:
            return any(node.is_stateful for function in self.functions for node in function.nodes())
        return bool(getattr(op_def(self.kind), "is_stateful", False))

    @property
    def predecessors(self) -> list["Node"]:
        return [*(tensor.node for tensor in self.inputs), *self.controls]

    def attr(self, name: str, default: Any = None) -> Any:
        """The value of an attribute that is a number, a flag, bytes, or a list of numbers."""
        if name not in self.attrs:
            return default
        kind = self.attrs[name].WhichOneof("value")
        return list(self.attrs[name].list.i) if kind == "list" else getattr(self.attrs[name], kind)


class Function:
    def __init__(self) -> None:
        self.arguments: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.effects: list[Node] = []  # They run although no output needs them.
        self.captures: dict[Tensor, Tensor] = {}  # for each tensor of an enclosing function, its argument
        self.is_compiled = False  # by XLA

    def new_argument(self, dtype: Any, shape: Shape = None) -> Tensor:
        argument = Node(self, "argument", ARGUMENT, [], [dtype], {}).outputs[0]
        argument.shape = shape
        return argument

    def capture(self, tensor: Tensor) -> Tensor:
        if tensor.node.function is not self and tensor not in self.captures:
            self.captures[tensor] = self.new_argument(tensor.dtype)
        return self.captures.get(tensor, tensor)

    def nodes(self) -> list[Node]:
        """The nodes that the outputs and effects need, each after its inputs."""
        needed = ancestors([*(tensor.node for tensor in self.outputs), *self.effects])
        return sorted((node for node in needed if node.kind != ARGUMENT), key=lambda node: node.number)

    def all_nodes(self) -> Iterator[Node]:
        """The function's nodes, and those of the functions that it calls."""
        for node in self.nodes():
            yield node
            for function in node.functions:
                yield from function.all_nodes()


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    found = set(pending := list(nodes))
    while pending:
        for earlier in pending.pop().predecessors:
            if earlier not in found:
                found.add(earlier)
                pending.append(earlier)
    return found


class Builder:
    """Adds nodes to a function. A tensor of an enclosing function is captured where it is used."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.scope = "Shared"  # Prefixes new names. The capital keeps the report from seeing a layer.
        self.controls: Sequence[Node] = ()
        self.made: list[Node] = []
        self._constants: dict[Any, dict[str, Any]] = {}  # Their attributes are slow to make, and recur.

    @contextlib.contextmanager
    def inside(self, function: Function, scope: str = "") -> Iterator[None]:
        before = self.function, self.scope, self.controls, self.made
        self.function, self.scope, self.controls, self.made = function, scope or self.scope, (), []
        try:
            yield
        finally:
            self.function, self.scope, self.controls, self.made = before

    def add(
        self, name: str, kind: str, inputs: Iterable[Tensor], dtypes: Iterable[Any], attrs: Mapping[str, Any]
    ) -> Node:
        own = [self.function.capture(each) for each in inputs]
        self.made.append(node := Node(self.function, name, kind, own, dtypes, attrs, self.controls))
        return node

    def copy(self, node: Node, inputs: Iterable[Tensor], **changed: Any) -> Node:
        attrs = {**node.attrs, **as_attrs(node.kind, changed)} if changed else node.attrs
        new = self.add(node.name, node.kind, inputs, (each.dtype for each in node.outputs), attrs)
        new.device, new.origin, new.called = node.device, node.origin, node.called
        return new

    def constant(self, value: Any, dtype: Any = tf.int32) -> Tensor:
        array = np.asarray(value, dtype.as_numpy_dtype)
        key = dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()
        if not (attrs := self._constants.get(key)):
            proto = AttrValue(tensor=tf.make_tensor_proto(array, dtype))
            attrs = self._constants[key] = {"value": proto, "dtype": AttrValue(type=dtype.as_datatype_enum)}
        return self.add(f"{self.scope}/Const", "Const", [], [dtype], attrs).outputs[0]

    def neutral(self, dtype: Any) -> Tensor:
        """Negative zero, which leaves every sum as it is. Adding +0 would turn -0 into +0."""
        return self.constant(complex(-0.0, -0.0) if dtype.is_complex else -0.0, dtype)

    def op(self, kind: str, *inputs: Any, **attrs: Any) -> Tensor:
        return self.node(kind, *inputs, **attrs).outputs[0]

    def node(self, kind: str, *inputs: Any, **attrs: Any) -> Node:
        """Adds an op as `tf.raw_ops` would, with the inputs by position. Plain numbers become constants."""
        definition, flat = op_def(kind), []
        pairs = list(zip(definition.input_arg, inputs, strict=True))
        for argument, given in pairs:
            for each in given if argument.number_attr else [given]:
                if argument.type_attr and isinstance(each, Tensor):
                    attrs[argument.type_attr] = each.dtype
        for argument, given in pairs:
            if argument.type_list_attr:
                flat += given
                attrs[argument.type_list_attr] = [each.dtype for each in given]
                continue
            own = tf.as_dtype(argument.type or attrs.setdefault(argument.type_attr, tf.int32))
            listed = given if argument.number_attr else [given]
            flat += [each if isinstance(each, Tensor) else self.constant(each, own) for each in listed]
            attrs |= {argument.number_attr: len(listed)} if argument.number_attr else {}
        protos = {each.name: each.default_value for each in definition.attr if each.HasField("default_value")}
        protos |= as_attrs(kind, attrs)
        dtypes = []
        for argument in definition.output_arg:
            if argument.type_list_attr:
                dtypes += protos[argument.type_list_attr].list.type
            else:
                count = protos[argument.number_attr].i if argument.number_attr else 1
                dtypes += [argument.type or protos[argument.type_attr].type] * count
        return self.add(f"{self.scope}/{kind}", kind, flat, map(tf.as_dtype, dtypes), protos)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor if tensor.dtype == dtype else self.op("Cast", tensor, DstT=dtype)

    def part(self, vector: Tensor, start: int, stop: int) -> Tensor:
        return self.op("Slice", vector, [start], [stop - start])

    def item(self, vector: Tensor, index: int) -> Tensor:
        return self.op("GatherV2", vector, index, 0)


def as_attrs(kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
    types = {each.name: each.type for each in op_def(kind).attr}
    return {name: _attr(types[name], value) for name, value in values.items()}


def _attr(kind: str, value: Any) -> Any:
    if kind.startswith("list("):
        field = _FIELDS[kind[5:-1]]
        return AttrValue(list=AttrValue.ListValue(**{field: [_plain(field, each) for each in value]}))
    return AttrValue(**{_FIELDS[kind]: _plain(_FIELDS[kind], value)})


def _plain(field: str, value: Any) -> Any:
    if field == "shape":
        return tf.TensorShape(value).as_proto()
    return value.as_datatype_enum if field == "type" else value.encode() if isinstance(value, str) else value


_FIELDS = {"type": "type", "int": "i", "bool": "b", "float": "f", "string": "s", "shape": "shape"}
