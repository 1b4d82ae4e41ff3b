"""A placed step as the page draws it: groups, and the bytes between them."""

from collections import Counter
from collections.abc import Sequence

from launcher.placement import grouping
from launcher.placement.names import Names
from launcher.records.placement import HOME, REST, Edge, Group, Layout, Node, Placement


def of(step: str, nodes: Sequence[Node], placement: Placement, is_exact: bool) -> Layout:
    """The layout of nodes that have their tasks. Groups come in the order of the forward pass."""
    keys = grouping.keys(grouping.unplaced(nodes), Names(placement.tasks), False)
    leaders = grouping.leaders(nodes)
    is_late, is_weight = grouping.after_gradients(nodes), grouping.from_weights(nodes)
    own = [
        (_label(key, node.task or HOME, placement), node.task or HOME)
        for key, node in zip(keys, nodes, strict=True)
    ]
    working = [at for at, node in enumerate(nodes) if node.role != "constant"]
    ends = dict.fromkeys((own[at] for at in working), len(nodes))
    ends |= {own[at]: at * (own[at][1] != HOME) for at in working if not (is_weight[at] or is_late[at])}
    places = {group: place for place, group in enumerate(sorted(ends, key=ends.__getitem__))}
    weights: Counter[tuple[str, str]] = Counter()
    counted, sent = set(), set()
    for at in working:
        if nodes[at].role == "variable" and leaders[at] not in counted:  # The others are the optimiser's.
            counted.add(leaders[at])
            weights[own[at]] += nodes[at].sizes[0]
        for giver, output in nodes[at].inputs:
            if nodes[giver].role not in ("constant", "variable") and own[giver] != own[at]:
                sent.add((giver, output, own[at]))
    between: Counter[tuple[int, int]] = Counter()
    arrived = set()
    for giver, output, group in sorted(sent):
        first, second = sorted((places[own[giver]], places[group]))
        is_new = (giver, output, group[1]) not in arrived  # A task gets a tensor once, for all its groups.
        arrived.add((giver, output, group[1]))
        between[first, second] += nodes[giver].sizes[output] * is_new
    groups = [Group(key, task, weights[key, task]) for key, task in places]
    return Layout(step, groups, [Edge(*ends, size) for ends, size in sorted(between.items())], is_exact)


def _label(key: str, task: str, placement: Placement) -> str:
    if task == HOME:
        return "(input)"
    return key if key != REST and placement.tasks.get(key) == task else "(the rest)"
