"""Random numbers. A worker skips ahead in Philox's stream, to its rows of one process's numbers."""

import random

import numpy as np
import tensorflow as tf

from launcher.partition import folding, sizes
from launcher.partition.graph import Function, Node, Tensor, as_attrs
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.layouts import WHOLE, Value

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_PHILOX, _AUTO = 1, 3
_RESERVED = 256  # A stateful kernel moves its counter this far for each number that it draws.


@rule(" ".join(_STATELESS.values()), always=True)
def stateless(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    shape = tuple(folding.elements(inputs[0]))
    layout = into.split_along(0, shape[0]) if shape else None
    alg = inputs[3]
    is_philox = alg.tensor.node.kind == "StatelessRandomGetAlg" or alg.ints in ([_PHILOX], [_AUTO])
    # XLA draws in another order.
    if not (layout and is_philox) or into.is_compiled:
        return [into.split_if_rows(*into.replicate(node, inputs, [shape]))]
    whole, key, counter, *rest = map(into.whole, inputs)
    at_once = 2 if node.outputs[0].dtype.size == 8 else 4
    begin, count, total = (into.cast(into.place[name], tf.int64) for name in ("begin", "count", "total"))
    row = into.op("FloorDiv", into.op("Prod", into.cast(whole, tf.int64), 0), total)
    first = into.op("Mul", begin, row)
    spare, wanted = into.op("FloorMod", first, at_once), into.op("Mul", count, row)
    # A truncated number takes as many words as it needs, of a stretch that is set aside for it.
    stride = at_once * _RESERVED // 4 if "Truncated" in node.kind else 1
    counter = _advanced(into, counter, into.op("Mul", into.op("FloorDiv", first, at_once), stride))
    length = into.cast(into.op("Pack", [into.op("AddV2", spare, wanted)]), whole.dtype)
    drawn = into.copy(node, [length, key, counter, *rest]).outputs[0]
    own = into.op("Slice", drawn, into.op("Pack", [spare]), into.op("Pack", [wanted]))
    made = into.op("Reshape", own, into.local_shape(whole, len(shape), 0))
    return into.shared(node, inputs, [made], [layout], [shape])


@rule(" ".join(_STATELESS), always=True)
def stateful(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value] | None:
    """Makes the op's counter an argument of the step. If the op is not `counted`, the lead draws."""
    if node not in into.draws:
        return None
    seeds = [node.attr("seed", 0), node.attr("seed2", 0)]
    if not any(seeds):
        draw = random.Random(f"{into.entropy} {list(into.draws).index(node)}")
        seeds = [draw.getrandbits(63), draw.getrandbits(63)]
    drawn, shape = into.draws[node], into.whole(inputs[0])
    counter = into.op("Bitcast", into.op("Pack", [drawn, seeds[1]]), type=tf.uint64)
    key = into.constant(np.array(seeds[:1], np.int64).view(np.uint64), tf.uint64)
    given = [inputs[0], Value(key, WHOLE, (1,)), Value(counter, WHOLE, (2,))]
    given += [Value(into.constant(_PHILOX), WHOLE, (), folding.array(_PHILOX)), *inputs[1:]]
    kind, traced = _STATELESS[node.kind], node.outputs[0]
    attrs = as_attrs(kind, {"dtype": traced.dtype, "Tshape": shape.dtype})
    twin = Node(node.function, node.name, kind, [], [traced.dtype], attrs)
    twin.origin, twin.outputs[0].shape = node.origin, traced.shape
    outputs = stateless(into, twin, given) if inputs[0].known is not None else None
    count = into.op("Prod", into.cast(shape, tf.int64), 0)
    into.draws[node] = into.op("AddV2", drawn, into.op("Mul", count, _RESERVED))
    return outputs or into.replicate(twin, given, [sizes.of_shape(traced.shape)])


def counted(*functions: Function) -> list[Node]:
    """The stateful ops whose counters the step keeps, and carries through its loops and branches."""
    found = []
    for node in (node for function in functions for node in function.nodes()):
        inner = (each for attr, called in node.called.items() if attr not in ("cond", "f") for each in called)
        found += [node] if node.kind in _STATELESS else counted(*inner)
    return found


def _advanced(into: Partitioner, counter: Tensor, steps: Tensor) -> Tensor:
    """A counter of 128 bits, held in two words, plus `steps`."""
    words = into.op("Bitcast", counter, type=tf.int64)
    low = into.op("AddV2", into.item(words, 0), steps)
    carries = into.op("LogicalAnd", into.op("Less", into.item(words, 0), 0), into.op("GreaterEqual", low, 0))
    high = into.op("AddV2", into.item(words, 1), into.cast(carries, tf.int64))
    return into.op("Bitcast", into.op("Pack", [low, high]), type=tf.uint64)
