"""Rewrites a step that was traced for the whole batch, so that each worker computes only its own rows.

Each tensor is whole, split along an axis, a partial sum, or the lead's alone. An op with a rule works on its
share. Any other gets whole inputs, which is slower and never wrong. The pass is pure: it knows nothing of
Keras, processes or networks.
"""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, NoReturn

import tensorflow as tf

from launcher.partition import messages, rules, sizes, work
from launcher.partition.graph import Function, Node, Tensor, UnsupportedError
from launcher.partition.interpreter import Partitioner
from launcher.partition.layouts import LEAD, WHOLE, Layout, Split, Value
from launcher.partition.messages import Message, Transport
from launcher.partition.resharding import SplitListError
from launcher.partition.work import Work

__all__ = ["Partitioned", "partition", "row_wise", "rules"]


class Partitioned(NamedTuple):
    """A rewritten step. Its one function serves every worker and every split of the rows.

    It takes the worker's `resharding.PLACE`, the `draws` counters that its last call returned (zeros at
    first), and then the step's arguments. It returns the step's outputs, whole, and then those counters.
    """

    function: Function
    draws: int
    on_lead: list[int]  # the outputs that only the lead gets, such as text
    messages: list[Message]
    work: Work


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Pauses garbage collection. The pass makes little garbage, and a collection walks all of TensorFlow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_gc()
def partition(
    step: Function,
    layouts: Sequence[Layout],
    transport: Transport,
    *,
    rows: int = 1,
    unsplit: Collection[int] = (),
    weights: Collection[object] = (),
    is_portable: Callable[[str], bool] = lambda _: True,
    entropy: int = 1,
) -> Partitioned:
    """Rewrites a step whose arguments have these `layouts`, of which some may be `Split(0)`.

    `entropy` seeds the random ops that have no seed. The estimate of work is for this many `rows`, and takes
    the `unsplit` arguments to be parts of the batch, and these shapes to be those of the `weights`.
    """
    into, outputs = _rewritten(step, layouts, transport, unsplit, is_portable, entropy)
    on_lead = [at for at, each in enumerate(outputs) if each.layout is LEAD and not each.tensor.is_numeric]
    _finish(into, [each.tensor if at in on_lead else into.to(each, WHOLE) for at, each in enumerate(outputs)])
    sent: list[Node] = [node for node in into.top.all_nodes() if node in into.sent]
    measured = work.measure(into.top, into.costs, rows, weights)
    return Partitioned(into.top, len(into.draws), on_lead, [into.sent[node] for node in sent], measured)


def row_wise(function: Function, layouts: Sequence[Layout], entropy: int) -> Partitioned | None:
    """As `partition`, but a worker gets only its own rows of each output. None if that takes a message."""

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError("its rows depend on each other")

    try:
        into, outputs = _rewritten(function, layouts, Transport(refuse), (), lambda _: True, entropy)
        if any(each.layout != Split(0) or None in map(sizes.static, each.shape[1:]) for each in outputs):
            return None
        _finish(into, [each.tensor for each in outputs])
    except UnsupportedError:
        return None
    if any(node.is_lead_only for node in into.top.all_nodes()):
        return None
    return Partitioned(into.top, len(into.draws), [], [], Work(0, {}))


def _rewritten(
    step: Function,
    layouts: Sequence[Layout],
    transport: Transport,
    unsplit: Collection[int],
    is_portable: Callable[[str], bool],
    entropy: int,
) -> tuple[Partitioner, list[Value]]:
    pairs = zip(step.arguments, layouts, strict=True)
    fixed = {(each.shape or [None])[0] for each, layout in pairs if layout == Split(0)}
    total = next(iter(fixed - {None}), sizes.ROWS)
    into = Partitioner(total or sizes.ROWS, transport, is_portable, entropy)
    try:
        outputs = into.run(step, _arguments(into, step, layouts, unsplit))
    except SplitListError:
        into = Partitioner(into.rows, transport, is_portable, entropy)
        into.splits_lists = False
        outputs = into.run(step, _arguments(into, step, layouts, unsplit))
    return into, outputs


def _finish(into: Partitioner, outputs: list[Tensor]) -> None:
    draws = into.op("Pack", list(into.draws.values())) if into.draws else into.constant([], tf.int64)
    into.top.outputs = [*outputs, draws]
    messages.schedule(into, into.transport, into.sent)


def _arguments(
    into: Partitioner, step: Function, layouts: Sequence[Layout], unsplit: Collection[int]
) -> list[Value]:
    for at, node in enumerate(rules.random.counted(step)):
        into.draws[node] = into.item(into.top.arguments[1], at)
    arguments = []
    for at, (traced, layout) in enumerate(zip(step.arguments, layouts, strict=True)):
        shape, own = sizes.of_shape(traced.shape) if traced.is_numeric else None, traced.shape
        if layout == Split(0):
            assert shape and own
            shape, own = (into.rows, *shape[1:]), (None, *own[1:])
        argument = into.top.new_argument(traced.dtype, own if layout is not LEAD else None)
        into.top.arguments.append(argument)
        arguments.append(Value(argument, layout, shape, culprit=traced.node if at in unsplit else None))
    return arguments
