"""Puts a function's sums into few messages. Sums that don't depend on each other travel together."""

import collections
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from launcher.partition.graph import Node, Tensor
from launcher.partition.resharding import Resharder, Sum

# A message costs about as much as 300 kB more in another, so small tensors travel together. A large one
# goes by itself, uncopied, as soon as the backward pass has made it.
LARGE = 1 << 19  # elements
# Integers travel as digits among the floats. Sums of these stay exact on the largest cluster.
_DIGIT_BITS = 10


class Transport(NamedTuple):
    # Writes the op that sums a vector over the workers.
    all_reduce: Callable[[Resharder, Tensor], Tensor]
    large_type: Any = tf.float32  # in which large sums of float32 travel


class Message(NamedTuple):
    node: Node
    bytes: int | None


def schedule(into: Resharder, transport: Transport, sent: dict[Node, Message]) -> None:
    """Replaces the function's sums with messages, which all workers send one at a time in one order."""
    nodes = into.function.nodes()
    last: list[Node] = []
    for members in _bucketed(nodes, sent):
        if isinstance(members[0], Sum):
            with into.inside(into.function, "all_reduce"):
                message = _send(into, transport, members)  # type: ignore[arg-type]
            sent[message.node] = message
            members = [message.node]
        members[0].controls += last
        last = members
    into.function.effects += last


def has_messages(node: Node, sent: dict[Node, Message]) -> bool:
    return any(inner in sent for function in node.functions for inner in function.all_nodes())


def _bucketed(nodes: list[Node], sent: dict[Node, Message]) -> list[list[Node]]:
    """The nodes of each message, in order. Each sum goes as late as it can, so that buckets fill."""
    senders = {node for node in nodes if isinstance(node, Sum) or has_messages(node, sent)}
    later: dict[Node, int] = collections.defaultdict(int)  # the longest chain of messages after a node
    for node in reversed(nodes):
        for earlier in node.predecessors:
            later[earlier] = max(later[earlier], later[node] + (node in senders))
    ordered = sorted(senders, key=lambda node: (-later[node], _made_at(node)))
    messages: list[list[Node]] = []
    for _, level in itertools.groupby(ordered, later.__getitem__):
        buckets: dict[Any, list[Node]] = {}
        filled: collections.Counter[Any] = collections.Counter()
        for node in level:
            if not isinstance(node, Sum) or (node.count or 0) >= LARGE:
                messages.append([node])
                continue
            buckets.setdefault(wire := _wire_type(node.outputs[0].dtype), []).append(node)
            filled[wire] += node.count or 0
            if filled[wire] >= LARGE:
                messages.append(buckets.pop(wire))
                del filled[wire]
        messages += buckets.values()
    return messages


def _made_at(node: Node) -> float:
    return node.inputs[0].node.number if isinstance(node, Sum) else node.number


def _send(into: Resharder, transport: Transport, members: list[Sum]) -> Message:
    first = members[0]
    wire = _wire_type(first.outputs[0].dtype)
    if (first.count or 0) >= LARGE and first.outputs[0].dtype == tf.float32 and not first.is_exact:
        wire = transport.large_type
    vectors = [into.op("Reshape", _encoded(into, each.inputs[0], wire), [-1]) for each in members]
    counts = [None if each.count is None else each.count * _width(each.outputs[0].dtype) for each in members]
    count = None if None in counts else sum(filter(None, counts))
    joined = into.op("ConcatV2", vectors, 0) if vectors[1:] else vectors[0]
    parts = [total := transport.all_reduce(into, joined)]
    message = next(node for node in reversed(into.made) if node.is_stateful)
    if vectors[1:]:
        lengths = (
            counts if count is not None else into.op("Pack", [into.op("Size", each) for each in vectors])
        )
        parts = into.node("SplitV", total, lengths, 0, num_split=len(vectors)).outputs
    for member, part in zip(members, parts, strict=True):
        result = member.outputs[0]
        is_fixed = result.shape is not None and None not in result.shape
        shape = result.shape if is_fixed else into.op("Shape", member.inputs[0])
        # The sum becomes the op that gives the result its shape, so that its users need not change.
        final = into.node("Reshape", _decoded(into, part, result.dtype), shape)
        member.kind, member.name = final.kind, final.name
        member.inputs, member.attrs = final.inputs, final.attrs
    return Message(message, count and count * wire.size)


def _wire_type(dtype: Any) -> Any:
    return tf.float64 if dtype in (tf.float64, tf.complex128) else tf.float32


def _width(dtype: Any) -> int:
    """How many numbers one element travels as."""
    return -(-8 * int(dtype.size) // _DIGIT_BITS) if dtype.is_integer else 2 if dtype.is_complex else 1


def _encoded(into: Resharder, tensor: Tensor, wire: Any) -> Tensor:
    if tensor.dtype.is_complex:
        return into.op("Bitcast", tensor, type=wire)
    if tensor.dtype.is_integer:
        column = into.op("Reshape", into.cast(tensor, tf.int64), [-1, 1])
        shifted = into.op("RightShift", column, _DIGIT_BITS * np.arange(_width(tensor.dtype)))
        tensor = into.op("BitwiseAnd", shifted, (1 << _DIGIT_BITS) - 1)
    return into.cast(tensor, wire)


def _decoded(into: Resharder, vector: Tensor, dtype: Any) -> Tensor:
    if dtype.is_complex:
        return into.op("Bitcast", into.op("Reshape", vector, [-1, 2]), type=dtype)
    if dtype.is_integer:
        digits = into.op("Reshape", into.cast(vector, tf.int64), [-1, _width(dtype)])
        vector = into.op("Sum", into.op("LeftShift", digits, _DIGIT_BITS * np.arange(_width(dtype))), 1)
    return into.cast(vector, dtype)
