"""What follows from an ONNX graph without its inputs: stored values, shapes, and a tensor's origins."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

RESHAPING = ("Identity", "Dropout", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Flatten")
_COPYING = (*RESHAPING, "Expand", "Tile", "Slice", "Split", "Gather", "Cast", "CastLike")
Origin = Literal["zeros", "stored", "input", "computed"]


class Graph:
    """An ONNX graph or subgraph. Names are looked up in it, and then in the graphs around it."""

    def __init__(self, graph: Any, opsets: dict[str, int], outer: "Graph | None" = None) -> None:
        self._graph, self._opsets, self._outer = graph, opsets, outer
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._types = {each.name: each.type for each in (*graph.input, *graph.value_info, *graph.output)}
        self._origins: dict[str, set[Origin]] = {}
        self._inputs = {each.name for each in graph.input} - set(self._stored)
        # What the inputs' values reach. It is found going forwards, since a model may be too deep to recurse.
        self._varying = set(self._inputs)
        for node in graph.node:
            is_reached = node.op_type not in ("Shape", "Size") and any(map(self._varies, node.input))
            if is_reached or any(each.HasField("g") for each in node.attribute):
                self._varying.update(filter(None, node.output))

    def nodes(self) -> Iterator[tuple["Graph", Any]]:
        for node in self._graph.node:
            yield self, node
            for inner in self._inner(node):
                yield from inner.nodes()

    def maker(self, name: str) -> Any:
        return self._owner(name)._makers.get(name)

    def dimensions(self, name: str) -> list[int | str]:
        declared = self._owner(name)._types.get(name)
        return (
            [each.dim_value or each.dim_param for each in declared.tensor_type.shape.dim] if declared else []
        )

    def value(self, name: str, known: dict[str, Any], sizes: dict[int | str, int] | None = None) -> Any:
        """A tensor's value, if it follows from stored and `known` values and named `sizes`. Else None."""
        if name not in known:
            known[name] = self._owner(name)._compute(name, known, sizes or {})
        return known[name]

    def origins(self, name: str) -> set[Origin]:
        """Where a tensor's elements come from, whatever decides its shape."""
        owner = self._owner(name)
        if name not in owner._origins:
            owner._origins[name] = owner._trace(name)
        return owner._origins[name]

    def _owner(self, name: str) -> "Graph":
        is_own = name in self._makers or name in self._stored or name in self._inputs
        return self if is_own or not self._outer else self._outer._owner(name)

    def _varies(self, name: str) -> bool:
        return name in self._owner(name)._varying

    def _inner(self, node: Any) -> list["Graph"]:
        return [Graph(each.g, self._opsets, self) for each in node.attribute if each.HasField("g")]

    def _compute(self, name: str, known: dict[str, Any], sizes: dict[int | str, int]) -> Any:
        if name in self._stored:
            return onnx.numpy_helper.to_array(self._stored[name])
        node = self._makers.get(name)
        if node is None or node.domain not in ("", "ai.onnx") or "Random" in node.op_type:
            return None
        if self._varies(name) and node.op_type not in RESHAPING:
            return None
        inputs = {}
        for each in filter(None, node.input):
            inputs[each] = self.value(each, known, sizes)
            if inputs[each] is None and node.op_type == "Shape" and sizes:
                shape = [
                    size if isinstance(size, int) else sizes.get(size, 1) for size in self.dimensions(each)
                ]
                inputs[each] = np.broadcast_to(0, shape) if shape else None
            if inputs[each] is None:
                return None
        with contextlib.suppress(Exception):  # It lacks some ops, and made-up sizes may not fit.
            results: Any = ReferenceEvaluator(node, opsets=self._opsets).run(None, inputs)
            return results[list(node.output).index(name)]
        return None

    def _trace(self, name: str) -> set[Origin]:
        if (value := self.value(name, {})) is not None:
            return {"stored" if np.any(value) else "zeros"}
        if (node := self._makers.get(name)) is None:
            return {"input"}
        if node.op_type == "ConstantOfShape":
            fills = (onnx.numpy_helper.to_array(each.t) for each in node.attribute)
            return {"stored" if any(map(np.any, fills)) else "zeros"}
        if node.op_type == "If":
            at = list(node.output).index(name)
            return {
                each for inner in self._inner(node) for each in inner.origins(inner._graph.output[at].name)
            }
        if node.op_type in ("Shape", "Size"):
            return {"stored"}
        is_copy = node.op_type in (*_COPYING, "Concat", "Where")
        if self._varies(name) and not is_copy:
            return {"computed"}
        inputs = node.input[:1] if node.op_type in _COPYING else node.input[node.op_type == "Where" :]
        each_ones = [self.origins(each) for each in inputs if each]
        if is_copy:
            return {origin for origins in each_ones for origin in origins}
        return {"zeros" if node.op_type == "Mul" and {"zeros"} in each_ones else "stored"}


def settings(node: Any) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
