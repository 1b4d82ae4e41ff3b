"""Rules that only say which axes of an op's inputs and outputs belong together, as an einsum's letters do."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from launcher.partition import folding, sizes
from launcher.partition.graph import Node, Tensor
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.layouts import PARTIAL, Split, Value
from launcher.partition.sizes import Size, Sizes
from launcher.partition.work import is_heavy

Axes = Sequence[Hashable]  # A label for each axis, or None for one that cannot be split.


class Labels(NamedTuple):
    """The axes along which an op may be split. An output that lacks the split label is a partial sum."""

    inputs: Sequence[Axes]  # Inputs past the last, and axes past the last, are whole.
    outputs: Sequence[Axes]
    broadcasts: bool = False  # An input's axis may have length 1.
    shapes: Mapping[int, Axes] = {}  # inputs that are shapes, with the labels of their elements
    unsplit: Collection[Hashable] = ()  # labels that only say which lengths are equal


Labeller = Callable[[Node, list[Value]], Labels | None]


def labelled(kinds: str) -> Callable[[Labeller], Labeller]:
    def register(labeller: Labeller) -> Labeller:
        rule(kinds)(lambda into, node, inputs: apply(into, node, inputs, labeller(node, inputs)))
        return labeller

    return register


def axes(rank: int, without: Collection[int] = ()) -> list[Hashable]:
    return [None if axis in without else axis for axis in range(rank)]


def apply(into: Partitioner, node: Node, inputs: list[Value], labels: Labels | None) -> list[Value] | None:
    if labels is None or not all(each.is_numeric for each in node.outputs):
        return None
    given = [*labels.inputs, *[()] * (len(inputs) - len(labels.inputs))]
    leader, label = _leader(inputs, given, labels)
    lengths = _lengths(inputs, given, labels)
    if leader and leader.split:
        lengths[label] = leader.shape[leader.split.axis]
    shapes = [
        tuple(lengths[each] if each in lengths else sizes.fresh() for each in own) for own in labels.outputs
    ]
    is_summed = leader and any(label not in own for own in labels.outputs)
    if not (leader and (split := leader.split)) or (is_summed and leader.recompute and not is_heavy(node)):
        return into.replicate(node, inputs, shapes)
    local = []
    for at, (value, own) in enumerate(zip(inputs, given, strict=True)):
        if label in (elements := labels.shapes.get(at, ())):
            local.append(into.local_shape(into.whole(value), len(elements), elements.index(label)))
        elif label in own:
            local.append(_share_of(into, value, split.at(own.index(label)), leader, labels.broadcasts))
        else:
            local.append(into.whole(value))
    layouts = (split.at(own.index(label)) if label in own else PARTIAL for own in labels.outputs)
    return into.shared(node, inputs, into.copy(node, local).outputs, layouts, shapes)


def _leader(inputs: list[Value], given: list[Axes], labels: Labels) -> tuple[Value | None, Hashable]:
    """The split input that the others follow: one that would cost a message to join, if there is any."""
    found = []
    for value, own in zip(inputs, given, strict=True):
        label = own[value.split.axis] if value.split and value.split.axis < len(own) else None
        is_unique = all(list(each).count(label) <= 1 for each in (*given, *labels.outputs))
        if label is not None and label not in labels.unsplit and is_unique:
            found.append((value, label))
    found.sort(key=lambda pair: pair[0].recompute is not None)
    return found[0] if found else (None, None)


def _lengths(inputs: list[Value], given: list[Axes], labels: Labels) -> dict[Hashable, Size]:
    seen: dict[Hashable, list[Size]] = {}
    described: list[tuple[Axes, Sizes]] = [
        (own, value.shape) for own, value in zip(given, inputs, strict=True) if own
    ]
    described += [(own, folding.elements(inputs[at])) for at, own in labels.shapes.items()]
    for own, shape in described:
        for label, length in zip(own, shape, strict=False):
            seen.setdefault(label, []).append(length)
    seen.pop(None, None)
    return {label: _common(lengths, labels.broadcasts) for label, lengths in seen.items()}


def _common(lengths: list[Size], broadcasts: bool) -> Size:
    lengths = [each for each in lengths if each != 1 or not broadcasts] or [1]
    if certain := [each for each in lengths if is_never_one(each)]:
        return certain[0]
    return lengths[0] if len(set(lengths)) == 1 or not broadcasts else sizes.fresh()


def is_never_one(length: Size) -> bool:
    return length != 1 if isinstance(length, int) else abs(length.factor) > 1 or "rows" in length.symbols


def _share_of(into: Partitioner, value: Value, split: Split, leader: Value, broadcasts: bool) -> Tensor:
    length = value.shape[split.axis]
    if broadcasts and length == 1:
        return into.whole(value)
    is_split_here = value.split and value.split.axis == split.axis
    if broadcasts and not (is_split_here or is_never_one(length)):
        return into.take_or_broadcast(value, split, leader)
    return into.to(value, split)
