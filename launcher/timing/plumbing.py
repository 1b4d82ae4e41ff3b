"""Telling the ops that sharing a step adds from the user's own."""

import bisect
from collections.abc import Callable, Container, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from launcher.records.events import Interval, Op
from launcher.records.op_names import MOVED_MAP, MOVED_MAP_TYPE, is_sum
from launcher.timing.collectives import ALL_REDUCE, is_collective


class Shared(NamedTuple):
    steps: Set[str] = frozenset()
    workers: Set[str] = frozenset()  # those that run no script


NOTHING_SHARED = Shared()


def users_ops(
    ops: list[Op], calls: Sequence[Interval], shared: Shared, nodes_at: Callable[[int], Container[str]]
) -> list[Op]:
    """The ops, with each sum as a collective, and without our eager ops for rows and variables.

    `calls` are the lead's, in order, and `nodes_at` gives the names in the graph that ran at a time.
    """
    if not (shared.steps or shared.workers):
        return ops
    calls = [call for call in calls if call.step in shared.steps]

    def is_map(op: Op) -> bool:
        """Whether this is our MapDefun for the moved maps. Unlike a user's, it is an eager op."""
        return op.name == op.type == "MapDefun" and op.name not in nodes_at(op.start)

    def is_ours(op: Op) -> bool:
        if op.name != op.type or op.type.startswith("IteratorGetNext") or op.name in nodes_at(op.start):
            return False
        if op.task in shared.workers or (shared.workers and is_collective(op.type)):
            return True
        begun = bisect.bisect(calls, op.start, key=lambda call: call.start)
        return bool(begun) and op.start <= calls[begun - 1].end

    kept = (Op(op.task, MOVED_MAP, MOVED_MAP_TYPE, op.start, op.end) if is_map(op) else op for op in ops)
    return [_as_sum(op) for op in kept if not (is_ours(op) or _is_on_device(op, "/check"))]


def _as_sum(op: Op) -> Op:
    if op.type == "EagerPyFunc" and is_sum(op.name):
        return replace(op, type=ALL_REDUCE)
    return replace(op, name=op.name.removesuffix("/sum")) if _is_on_device(op, "/sum") else op


def _is_on_device(op: Op, part: str) -> bool:
    """Whether the op is this part of a sum on GPUs: the sum itself, or a check that sends nothing."""
    return op.name.endswith(part) and is_collective(op.type) and is_sum(op.name.removesuffix(part))
