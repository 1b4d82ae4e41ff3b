"""A Function as TensorFlow's FunctionDefs, for the lead or for the other workers."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from launcher.internals.tensorflow import AttrValue, FunctionDef, op_def
from launcher.partition.graph import Builder, Function, Node, Tensor


def write(function: Function, name: str, is_lead: bool = True, scope: str = "") -> list[Any]:
    """The function's FunctionDef, after those that it calls. `scope` goes before each op's name."""
    library: list[Any] = []
    _Writer(library, is_lead, scope).write(function, name)
    return library


def unique_names(nodes: list[Node]) -> dict[Node, str]:
    """A unique name for each node. A traced op keeps its name, by which the report knows it."""
    names: dict[Node, str] = {}
    taken: set[str] = set()
    for node in sorted(nodes, key=lambda node: node.origin is None):
        names[node] = node.name if node.name not in taken else f"{node.name}.{len(taken)}"
        taken.add(names[node])
    return names


class _Writer:
    def __init__(self, library: list[Any], is_lead: bool, scope: str) -> None:
        self._library, self._is_lead, self._scope = library, is_lead, scope

    def write(self, function: Function, name: str) -> None:
        definition, nodes = FunctionDef(), function.nodes()
        signature = definition.signature
        names = {node: self._scope + own for node, own in unique_names(nodes).items()}
        signature.name = name
        references: dict[Tensor, str] = {}
        for index, argument in enumerate([*function.arguments, *function.captures.values()]):
            references[argument] = names[argument.node] = f"shared_input_{index}"
            signature.input_arg.add(name=references[argument], type=argument.dtype.as_datatype_enum)
            if argument.shape is not None and argument.is_numeric:
                shapes = definition.arg_attr[index].attr["_output_shapes"].list.shape
                shapes.append(tf.TensorShape(argument.shape).as_proto())
        for node in nodes:
            if node.is_lead_only and not self._is_lead:
                references |= {
                    each: _reference(f"{names[node]}.out{each.index}", each) for each in node.outputs
                }
            else:
                references |= zip(node.outputs, _references(node, names[node]), strict=True)
        for node in nodes:
            if node.is_lead_only and not self._is_lead:
                _write_stand_in(definition, node, names)
            else:
                self._write_node(definition, node, names, references)
        for index, output in enumerate(function.outputs):
            signature.output_arg.add(name=f"shared_output_{index}", type=output.dtype.as_datatype_enum)
            definition.ret[f"shared_output_{index}"] = references[output]
        for effect in dict.fromkeys(function.effects):
            signature.control_output.append(names[effect])
            definition.control_ret[names[effect]] = names[effect]
        signature.is_stateful = any(node.is_stateful for node in nodes)
        if function.is_compiled:
            definition.attr["_XlaMustCompile"].b = definition.attr["_noinline"].b = True
        self._library.append(definition)

    def _write_node(
        self, definition: Any, node: Node, names: dict[Node, str], references: dict[Tensor, str]
    ) -> None:
        inputs = [references[each] for each in node.inputs]
        inputs += dict.fromkeys(f"^{names[each]}" for each in node.controls)
        written = definition.node_def.add(
            name=names[node], op=node.kind, input=inputs, device=node.device, attr=node.attrs
        )
        for attr, functions in node.called.items():
            called = []
            for function in functions:
                called.append(f"{definition.signature.name}_{len(self._library)}")
                self.write(function, called[-1])
            if attr == "branches":
                written.attr[attr].CopyFrom(AttrValue(list={"func": [{"name": each} for each in called]}))
            else:
                written.attr[attr].CopyFrom(AttrValue(func={"name": called[0]}))


def _references(node: Node, name: str) -> Iterator[str]:
    for argument in op_def(node.kind).output_arg:
        count = node.attrs[argument.number_attr].i if argument.number_attr else 1
        count = len(node.attrs[argument.type_list_attr].list.type) if argument.type_list_attr else count
        yield from (f"{name}:{argument.name}:{index}" for index in range(count))


def _reference(name: str, tensor: Tensor) -> str:
    return next(_references(_dummy(tensor.dtype), name))


def _write_stand_in(definition: Any, node: Node, names: dict[Node, str]) -> None:
    """Writes dummies for a lead-only op. They wait for the same ops, so all workers keep one order."""
    waits = dict.fromkeys(f"^{names[each]}" for each in node.predecessors)
    definition.node_def.add(name=names[node], op="NoOp", input=list(waits))
    for output in node.outputs:
        made, name = _dummy(output.dtype), f"{names[node]}.out{output.index}"
        definition.node_def.add(name=name, op=made.kind, input=[f"^{names[node]}"], attr=made.attrs)


def _dummy(dtype: Any) -> Node:
    builder = Builder(Function())
    if dtype == tf.resource:
        return builder.node("VarHandleOp", dtype=tf.float32, shape=[])
    if dtype == tf.variant:
        return builder.node("OptionalNone")
    return (builder.constant(b"", dtype) if dtype == tf.string else builder.neutral(dtype)).node
