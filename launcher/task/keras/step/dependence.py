"""Which tensors of a graph differ from worker to worker."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf


class Dependence:
    """They come from the worker's rows or from random numbers, with no all-reduce on the way."""

    def __init__(self, graph: Any, rows: Iterable[Any]) -> None:
        self._graph = graph
        self._local = {tensor.name for tensor in rows}
        self._common: set[str] = set()
        self._seen = 0

    def declare_common(self, tensor: Any) -> None:
        self._common.add(tensor.name)
        self._local.discard(tensor.name)

    def is_local(self, tensor: Any) -> bool:
        if not tf.is_symbolic_tensor(tensor):
            return False
        if tensor.graph is not self._graph:
            return True  # Nothing is known of the bodies of loops and conditions.
        ops = self._graph.get_operations()
        for op in ops[self._seen :]:
            self._follow(op)
        self._seen = len(ops)
        return tensor.name in self._local

    def _follow(self, op: Any) -> None:
        inputs = [tensor.name for tensor in op.inputs]
        if op.type == "AssignVariableOp" and inputs[1] not in self._local:
            self._local.discard(inputs[0])
        elif "Random" in op.type or not self._local.isdisjoint(inputs):
            self._local.update({tensor.name for tensor in op.outputs} - self._common)
            if op.type.startswith(("Assign", "ResourceScatter")):
                self._local.add(inputs[0])
