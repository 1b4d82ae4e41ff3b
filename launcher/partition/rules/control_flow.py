"""Loops, branches and compiled calls. Their conditions are whole, so all workers take the same path."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.internals.tensorflow import AttrValue
from launcher.partition import messages
from launcher.partition.graph import Function, Node, Tensor, UnsupportedError, as_attrs
from launcher.partition.interpreter import Partitioner, rule
from launcher.partition.layouts import LEAD, PARTIAL, WHOLE, Layout, Split, Value
from launcher.partition.rules.lists import instance, like, summary
from launcher.partition.rules.random import counted

_STATEFUL = {"PartitionedCall": "StatefulPartitionedCall"}
_MOST_TRIES = 12
# TensorFlow's own kernels for these draw other numbers, or do not exist.
_NEED_XLA = (
    *("StatelessRandom", "StatelessTruncated", "StatelessParameterized", "StatelessMultinomial"),
    *("StatelessShuffle", "Xla"),
)


class _Invariant(NamedTuple):
    """What holds of a loop variable in every iteration."""

    layout: Layout
    sizes: Any
    known: Any
    is_blank: bool
    is_pinned: bool = False  # The body's result is converted to this layout, whatever its own.

    def is_like(self, other: "_Invariant") -> bool:
        own, theirs = (None if each.known is None else each.known.tolist() for each in (self, other))
        return (*self[:2], own, *self[3:]) == (*other[:2], theirs, *other[3:])


@rule("While StatelessWhile", always=True)
def loop(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value]:
    (condition,), (body,) = node.called["cond"], node.called["body"]
    inputs = [_without_partial(into, each) for each in inputs]
    carried = [at for at in range(len(inputs)) if not _is_passed_on(body, at)]
    invariants = {at: _first_invariant(inputs[at]) for at in carried}
    draws = {each: into.draws[each] for each in counted(body)}

    def enter(traced: Function) -> tuple[Function, list[Value]]:
        function, arguments = Function(), list(inputs)
        for at, invariant in invariants.items():
            function.arguments.append(argument := function.new_argument(inputs[at].tensor.dtype))
            arguments[at] = instance(argument, *invariant[:3])
            arguments[at].blank = (lambda _, own=argument: own) if invariant.is_blank else None
            arguments[at].culprit = inputs[at].culprit
        into.draws |= {each: function.new_argument(tf.int64) for each in draws}
        function.arguments += [into.draws[each] for each in draws]
        with into.inside(function):
            return function, into.run(traced, arguments)

    for _ in range(_MOST_TRIES):
        new_body, results = enter(body)
        before = invariants
        invariants = {at: _widened(into, before[at], inputs[at], results[at]) for at in carried}
        if all(invariants[at].is_like(before[at]) for at in carried):
            break
        if any(before[at].layout is WHOLE and isinstance(invariants[at].layout, Split) for at in carried):
            # A list that was given a state while that was whole may now hold its shards.
            wholes = [at for at in carried if inputs[at].blank and invariants[at].layout is WHOLE]
            invariants |= {at: _first_invariant(inputs[at]) for at in wholes if not invariants[at].is_pinned}
    else:
        raise UnsupportedError(f"the layouts in the loop {node.name} do not settle")
    models = {at: Value(inputs[at].tensor, each.layout, each.sizes) for at, each in invariants.items()}
    # An output that is dropped may have waited for the body's effects.
    producers = (each.tensor.node for each in results)
    new_body.effects += [each for each in producers if each.controls and each.function is new_body]
    counters = [into.draws[each] for each in draws]
    _finish(into, new_body, [(results[at], models[at]) for at in carried], counters)
    new_condition, (goes_on,) = enter(condition)
    _finish(into, new_condition, [(goes_on, Value(goes_on.tensor, WHOLE, ()))])
    captured = share_captures([new_condition, new_body])
    new_body.outputs += new_body.captures.values()
    given = [*(_converted(into, inputs[at], models[at]) for at in carried), *draws.values(), *captured]
    dtypes = [each.dtype for each in given]
    # With no `output_shapes`, TensorFlow would take the variables to end in the shapes that they began in.
    called = {"cond": [new_condition], "body": [new_body]}
    new = _call(into, node, given, dtypes, called, T=dtypes, output_shapes=[None] * len(given))
    into.draws |= zip(draws, new.outputs[len(carried) :], strict=False)
    outputs = [_after(into, each, new) if each.tensor.dtype == tf.resource else each for each in inputs]
    for at, tensor in zip(carried, new.outputs, strict=False):
        outputs[at] = instance(tensor, *invariants[at][:3])
        outputs[at].culprit = results[at].culprit
    return outputs


@rule("If StatelessIf Case StatelessCase", always=True)
def branch(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value]:
    choice, arguments = into.whole(inputs[0]), [_without_partial(into, each) for each in inputs[1:]]
    results: dict[Function, list[Value]] = {}
    called: dict[str, list[Function]] = {}
    draws = {each: into.draws[each] for each in counted(*node.functions)}
    drawn: dict[Function, dict[Node, Tensor]] = {}
    for attr, branches in node.called.items():
        for traced in branches:
            called.setdefault(attr, []).append(function := Function())
            # Rows are gathered, or cut out, only if the branch that needs them is taken.
            own = [
                each if each.recompute else dataclasses.replace(each, home=function, forms=dict(each.forms))
                for each in arguments
            ]
            with into.inside(function):
                results[function] = into.run(traced, own)
            drawn[function], into.draws = into.draws, into.draws | draws
    models = [_common(into, values) for values in zip(*results.values(), strict=True)]
    for function, values in results.items():
        counters = [drawn[function][each] for each in draws]
        _finish(into, function, list(zip(values, models, strict=True)), counters)
    captured = share_captures(list(results))
    dtypes = [each.dtype for each in (*node.outputs, *draws.values())]
    types = {"Tin": [each.dtype for each in captured], "Tout": dtypes}
    new = _call(into, node, [choice, *captured], dtypes, called, **types, output_shapes=[])
    into.draws |= zip(draws, new.outputs[len(models) :], strict=True)
    return [
        instance(tensor, each.layout, each.sizes, each.known)
        for tensor, each in zip(new.outputs, models, strict=False)
    ]


@rule("PartitionedCall StatefulPartitionedCall", always=True)
def compiled_call(into: Partitioner, node: Node, inputs: list[Value]) -> list[Value]:
    """Rewrites a compiled call. It stays compiled unless it needs a message, which XLA cannot send."""
    inputs = [_without_partial(into, each) for each in inputs]
    was_compiled, into.is_compiled = into.is_compiled, True
    with into.inside(function := Function()):
        results = into.run(node.called["f"][0], inputs)
    into.is_compiled = was_compiled
    _finish(into, function, [(each, each) for each in results])
    function.is_compiled = not any(each in into.sent for each in function.all_nodes())
    captured = share_captures([function])
    dtypes = [each.dtype for each in node.outputs]
    new = _call(into, node, captured, dtypes, {"f": [function]}, Tin=[each.dtype for each in captured])
    if not function.is_compiled:
        new.attrs = {name: value for name, value in new.attrs.items() if not name.startswith("_")}
        for each in list(function.all_nodes()):
            if each.kind.startswith(_NEED_XLA) and not each.called:
                _compile_alone(into, each)
    return [
        Value(tensor, each.layout, each.sizes, each.known, culprit=each.culprit)
        for tensor, each in zip(new.outputs, results, strict=True)
    ]


def _compile_alone(into: Partitioner, node: Node) -> None:
    """Turns a node into the call of a compiled function that has only its op."""
    with into.inside(function := Function()):
        function.outputs = into.copy(node, node.inputs).outputs
    function.is_compiled = True
    node.kind = "StatefulPartitionedCall"  # Or constant folding would run it without XLA.
    node.inputs, node.called = list(function.captures), {"f": [function]}
    types = {"Tin": [each.dtype for each in node.inputs], "Tout": [each.dtype for each in node.outputs]}
    node.attrs = {**as_attrs(node.kind, types), "_XlaMustCompile": AttrValue(b=True)}


def _is_passed_on(body: Function, at: int) -> bool:
    tensor = body.outputs[at]
    while tensor.node.kind == "Identity":
        tensor = tensor.node.inputs[0]
    return tensor is body.arguments[at]


def _without_partial(into: Partitioner, value: Value) -> Value:
    """Sums a partial value before the call, where it can share a message with other sums."""
    return Value(into.whole(value), WHOLE, value.sizes) if value.layout is PARTIAL else value


def _first_invariant(value: Value) -> _Invariant:
    is_free = value.recompute or (value.layout is LEAD and value.tensor.is_numeric)
    is_list = value.tensor.dtype == tf.variant
    layout = WHOLE if is_free and not is_list else value.layout
    return _Invariant(layout, *summary(value), value.blank is not None)


def _widened(into: Partitioner, invariant: _Invariant, first: Value, result: Value) -> _Invariant:
    if result.blank:
        return invariant
    if invariant.is_blank:
        return _Invariant(result.layout, *summary(result), False)
    shape, known = summary(Value(result.tensor, invariant.layout, invariant.sizes, invariant.known), result)
    layout, is_pinned = invariant.layout, invariant.is_pinned
    if result.layout is LEAD and not result.tensor.is_numeric:
        layout = LEAD
    elif layout is WHOLE and not is_pinned:
        is_open = result.tensor.is_numeric or first.blank
        if result.split and is_open and (first.blank or into.can_split(first.sizes, result.split)):
            layout, shape = result.split, shape if result.tensor.is_numeric else summary(result)[0]
        elif result.layout is PARTIAL:
            layout = PARTIAL
    elif isinstance(layout, Split):
        common = result.split and layout.common(result.split)
        if common or not into.can_split(result.sizes, layout):
            layout, is_pinned = common or WHOLE, not common
    if isinstance(layout, Split):
        if shape is None:
            return _Invariant(WHOLE, None, None, False, True)
        shape = _with_rows(into, shape, layout)
    return _Invariant(layout, shape, known, False, is_pinned)


def _common(into: Partitioner, values: Sequence[Value]) -> Value:
    """A value with the layout and sizes that suit this output of every branch."""
    real = [each for each in values if not each.blank and each.tensor.node.kind != "FakeParam"]
    given = real or values
    model = Value(given[0].tensor, WHOLE, *summary(given[0]))
    for each in given[1:]:
        model.sizes, model.known = summary(model, each)
    if any(each.layout is LEAD and not each.tensor.is_numeric for each in given):
        model.layout = LEAD
    layout = next((each.split for each in given if each.split and not each.recompute), None)
    layout = layout or next((each.split for each in given if each.split), None)
    for each in given:
        if layout and each.split and each.split.axis == layout.axis:
            layout = layout.common(each.split)
        elif layout and not (each.tensor.is_numeric and into.can_split(each.sizes, layout)):
            layout = None
    if layout and model.sizes is not None and all(each.tensor.node.kind != "FakeParam" for each in values):
        model.layout, model.sizes = layout, _with_rows(into, model.sizes, layout)
    return model


def _with_rows(into: Partitioner, shape: Any, split: Split) -> Any:
    length = summary(Value(into.place["total"], WHOLE, (into.length(split),)))[0]
    return (*shape[: split.axis], *length, *shape[split.axis + 1 :])


def _converted(into: Partitioner, value: Value, model: Value) -> Tensor:
    if model.layout is LEAD:  # What the other workers have in its place is never used.
        return value.tensor if value.layout is LEAD else into.whole(value)
    return like(into, value, model)


def _finish(
    into: Partitioner, function: Function, outputs: list[tuple[Value, Value]], draws: Sequence[Tensor] = ()
) -> None:
    with into.inside(function):
        function.outputs = [into.op("Identity", _converted(into, *each)) for each in outputs]
        function.outputs += [into.op("Identity", each) for each in draws]
        messages.schedule(into, into.transport, into.sent)


def share_captures(functions: list[Function]) -> list[Tensor]:
    """Gives the functions the same arguments: those tensors from outside that any of them uses."""
    used = {tensor for function in functions for node in function.nodes() for tensor in node.inputs}
    outer = dict.fromkeys(
        outer for each in functions for outer, inner in each.captures.items() if inner in used
    )
    for function in functions:
        function.captures = {tensor: function.capture(tensor) for tensor in outer}
    return list(outer)


def _call(
    into: Partitioner,
    node: Node,
    inputs: list[Tensor],
    dtypes: list[Any],
    called: dict[str, list[Function]],
    **attrs: Any,
) -> Node:
    new = into.add(node.name, node.kind, inputs, dtypes, {**node.attrs, **as_attrs(node.kind, attrs)})
    new.called, new.device, new.origin = called, node.device, node.origin
    if messages.has_messages(new, into.sent):
        new.kind = _STATEFUL.get(new.kind, new.kind.removeprefix("Stateless"))
        # Unless it is lowered, a loop runs its iterations in turn, and so sends its messages in order.
        new.attrs = {name: value for name, value in new.attrs.items() if name != "_lower_using_switch_merge"}
    return new


def _after(into: Partitioner, value: Value, node: Node) -> Value:
    with into.inside(into.function):
        into.controls = [node]
        return Value(into.op("Identity", value.tensor), value.layout, value.sizes)
