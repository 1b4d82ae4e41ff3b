"""Taking a pipeline's maps off its rows, so that they can be applied later, by the worker that gets a row.

What has a state or an effect stays where it is, in the pipeline on the lead: reading a file, a table, a
Python callback, a seeded draw. So it still sees the same rows in the same order.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from launcher.data_parallel.program import Loaded
from launcher.data_parallel.step import is_built_in, serialised
from launcher.internals import datasets
from launcher.partition import reading, writing
from launcher.partition.graph import ARGUMENT, Function, Node, Tensor

_numbers = itertools.count()


@dataclass
class Rows:
    """A stage of a pipeline, as a dataset of raw rows and the ops that remain to be applied to each."""

    dataset: Any
    arguments: list[Tensor]  # a raw row
    outputs: list[Tensor]
    effects: list[Node] = field(default_factory=list)
    constants: dict[Tensor, Any] = field(default_factory=dict)  # further arguments, with their values
    kept: list[object] = field(default_factory=list)  # what the dataset needs to stay alive

    def function(self) -> Function:
        """The remaining ops, as a function of a raw row and then the constants."""
        function = Function()
        function.outputs, function.effects = self.outputs, self.effects
        used = {*self.outputs, *(each for node in function.nodes() for each in node.inputs)}
        function.arguments = [*self.arguments, *(each for each in self.constants if each in used)]
        return function

    @property
    def has_work(self) -> bool:
        return any(node.kind not in ("Identity", "Const", "NoOp") for node in self.function().nodes())


def of(stage: Any) -> Rows | None:
    """The stage as Rows. None if its rows lack the fixed shapes that batching needs."""
    if datasets.map_function(stage):
        (source,) = datasets.inputs(stage)
        found = _with_map(of(source), stage) or _with_map(_unchanged(source), stage)
    elif datasets.is_zip(stage):
        found = _zipped(list(map(of, datasets.inputs(stage))))
    elif datasets.is_reordering(stage) and (found := of(*datasets.inputs(stage))):
        dataset = datasets.reordered(stage, found.dataset)
        found = None if dataset is None else replace(found, dataset=dataset)
    else:
        found = None
    if found and found.has_work and are_fixed(found.dataset.element_spec):
        return found
    return _unchanged(stage) if are_fixed(datasets.flat_specs(stage)) else None


def are_fixed(specs: Iterable[Any]) -> bool:
    return all(
        each.shape.is_fully_defined() and each.dtype not in (tf.variant, tf.resource) for each in specs
    )


def stays_on_lead(node: Node) -> bool:
    if node.called:
        return any(stays_on_lead(each) for function in node.functions for each in function.nodes())
    if "PyFunc" in node.kind or node.kind == "ReadFile" or not is_built_in(node.kind):
        return True
    if any(each.HasField("func") for each in node.attrs.values()):
        return True
    if "seed2" in node.attrs and not any(each.dtype == tf.resource for each in node.inputs):
        return bool(node.attr("seed") or node.attr("seed2"))
    return node.is_stateful and node.kind != "Assert"


def _unchanged(stage: Any) -> Rows:
    arguments = [_argument(each.dtype, each.shape) for each in datasets.flat_specs(stage)]
    return Rows(datasets.flattened(stage), arguments, list(arguments), kept=[stage])


def _zipped(parts: list[Rows | None]) -> Rows | None:
    if len(found := list(filter(None, parts))) < len(parts):
        return None
    return Rows(
        datasets.flattened(tf.data.Dataset.zip(tuple(each.dataset for each in found))),
        [tensor for each in found for tensor in each.arguments],
        [tensor for each in found for tensor in each.outputs],
        [node for each in found for node in each.effects],
        {tensor: value for each in found for tensor, value in each.constants.items()},
        list(found),
    )


def _with_map(rows: Rows | None, stage: Any) -> Rows | None:
    """The rows with one more map. None if its part on the lead would need an earlier map's result."""
    if not rows:
        return None
    concrete = datasets.map_function(stage)
    function, count = reading.read(concrete.graph), len(rows.outputs)
    nodes, given = function.nodes(), dict(zip(function.arguments, rows.outputs, strict=False))
    _substitute(nodes, given)
    constants = rows.constants | dict(zip(function.arguments[count:], concrete.captured_inputs, strict=True))
    outputs = [given.get(each, each) for each in function.outputs]
    joined = replace(rows, outputs=outputs, effects=[*rows.effects, *function.effects], constants=constants)
    on_lead = _producers(filter(stays_on_lead, nodes))
    if any(node.kind not in ("Identity", "Const") for node in on_lead.difference(nodes)):
        return None
    return _with_part_on_lead(joined, on_lead, stage) if on_lead else joined


def _with_part_on_lead(rows: Rows, on_lead: set[Node], stage: Any) -> Rows | None:
    everything = rows.function()
    part, rest = Function(), [node for node in everything.nodes() if node not in on_lead]
    needed = dict.fromkeys([*(each for node in rest for each in node.inputs), *rows.outputs])
    computed = {node for node in on_lead if node.kind != "Const"}
    crossing = [each for each in needed if each in rows.arguments or each.node in computed]
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in crossing]
    if not (crossing and are_fixed(specs)):
        return None
    for node in everything.nodes():  # Each side keeps only its own order.
        node.controls = [] if node in on_lead else [each for each in node.controls if each not in on_lead]
    part.effects = sorted((node for node in on_lead if node.is_stateful), key=lambda node: node.number)
    for earlier, later in itertools.pairwise(part.effects):
        later.controls = [earlier]
    part.arguments, part.outputs = everything.arguments, crossing
    loaded = Loaded(serialised(writing.write(part, name := f"shared_input_{next(_numbers)}")))
    captures = [rows.constants[each] for each in part.arguments[len(rows.arguments) :]]
    raw = {tensor: _argument(tensor.dtype, spec.shape) for tensor, spec in zip(crossing, specs, strict=True)}
    _substitute(rest, raw)
    return Rows(
        datasets.mapped(stage, rows.dataset, name, captures, specs),
        list(raw.values()),
        [raw.get(each, each) for each in rows.outputs],
        [node for node in rows.effects if node not in on_lead],
        rows.constants,
        [rows, loaded],
    )


def _producers(nodes: Iterable[Node]) -> set[Node]:
    """These nodes, and all that their inputs come from."""
    found = set(pending := list(nodes))
    while pending:
        earlier = {each.node for each in pending.pop().inputs if each.node.kind != ARGUMENT} - found
        found |= earlier
        pending += earlier
    return found


def _substitute(nodes: list[Node], new: dict[Tensor, Tensor]) -> None:
    for node in nodes:
        node.inputs = [new.get(each, each) for each in node.inputs]


def _argument(dtype: Any, shape: Any) -> Tensor:
    return Function().new_argument(dtype, None if shape.rank is None else tuple(shape))
