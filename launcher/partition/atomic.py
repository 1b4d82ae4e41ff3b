"""Making a partitioned step repeatable: one that fails at a message has then changed next to nothing."""

import tensorflow as tf

from launcher.partition import Partitioned
from launcher.partition.graph import Node, Tensor, ancestors

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Identity")


def defer_effects(step: Partitioned) -> set[Tensor]:
    """Delays writes and prints until the last message. Returns the resources still written before it."""
    nodes, sent = step.function.nodes(), {each.node for each in step.messages}
    senders = [node for node in nodes if sent.intersection(_with_inner(node))]
    early = ancestors(senders)
    last = set(senders).difference(ancestors(each for node in senders for each in node.predecessors))
    written = set()
    for node in filter(_has_effect, nodes):
        if node in early:
            written |= {_handle(each) for each in node.inputs if each.dtype == tf.resource}
        else:
            node.controls += last
    return written


def _has_effect(node: Node) -> bool:
    return any(each.is_stateful and not each.called and each.kind not in _READS for each in _with_inner(node))


def _with_inner(node: Node) -> list[Node]:
    return [node, *(each for function in node.functions for each in function.all_nodes())]


def _handle(tensor: Tensor) -> Tensor:
    """The resource that a tensor passes on, traced back through identities and loops."""
    while tensor.node.inputs and (tensor.node.kind.startswith("Identity") or "While" in tensor.node.kind):
        tensor = tensor.node.inputs[tensor.index]
    return tensor
