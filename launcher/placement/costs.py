"""Each op's time from the traces, and each unit's memory from the graph."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from launcher.placement import grouping
from launcher.records.events import Op
from launcher.records.placement import Node


def of_ops(
    nodes: Sequence[Node], calls: Sequence[Sequence[Op]], paces: dict[str, tuple[int, int, float]]
) -> list[float]:
    """Each node's microseconds at speed 1. `paces` has each task's pool, its lanes, and the task's speed."""
    places = {node.name: at for at, node in enumerate(nodes)}
    known: dict[str, int | None] = {}
    seen: list[list[float]] = []
    for ops in calls:
        seen.append(own := [0.0] * len(nodes))
        pools: dict[int, list[Op]] = defaultdict(list)
        for op in ops:
            pools[paces[op.task][0]].append(op)
        for sharing in pools.values():
            for op, micros in zip(sharing, shares(sharing, paces[sharing[0].task][1]), strict=True):
                if op.name not in known:
                    known[op.name] = next((places[name] for name in _forms(op.name) if name in places), None)
                if (at := known[op.name]) is not None:
                    own[at] += micros * paces[op.task][2]
    return list(map(statistics.fmean, zip(*seen, strict=True)))


def shares(ops: Sequence[Op], lanes: int) -> list[float]:
    """Each op's CPU time under processor sharing. Ops that overlap on a core each seem as long as all."""
    moments = sorted(
        (when, is_end, at) for at, op in enumerate(ops) for when, is_end in ((op.start, 0), (op.end, 1))
    )
    found, served, running, before = [0.0] * len(ops), 0.0, 0, 0
    for when, is_end, at in moments:
        served += (when - before) * min(1, lanes / running) if running else 0
        found[at] += served if is_end else -served
        running, before = running + (-1 if is_end else 1), when
    return found


def _forms(name: str) -> Iterator[str]:
    """The names that a traced op may have had in the graph. Grappler and inlining add to both ends."""
    parts = name.split("/")
    for start in range(len(parts)):
        for end in range(len(parts), start, -1):
            if "PartitionedCall" not in parts[end - 1] or end - start > 1:
                yield "/".join(parts[start:end])
    for marker in ("ArithmeticOptimizer/", "ConstantFolding/"):  # scope/Marker/Rewrite_name
        scope, found, rest = name.rpartition("PartitionedCall/")[2].partition(marker)
        if found:
            yield scope + rest.partition("_")[2]


def memory(nodes: Sequence[Node]) -> list[float]:
    """Each node's bytes: variables, their gradients, and the activations kept for the backward pass."""
    is_late, is_weight = grouping.after_gradients(nodes), grouping.from_weights(nodes)
    leaders, held = grouping.leaders(nodes), [0.0] * len(nodes)
    updated = {leaders[at] for at in range(len(nodes)) if is_late[at]}
    kept = set()
    for at, node in enumerate(nodes):
        if node.role == "variable":
            held[at] = node.sizes[0] * (1 + (leaders[at] in updated))
            updated.discard(leaders[at])
        kept |= {each for each in node.inputs if is_late[at] and not (is_late[each[0]] or is_weight[each[0]])}
    for at, output in kept:
        held[at] += nodes[at].sizes[output]
    return held
