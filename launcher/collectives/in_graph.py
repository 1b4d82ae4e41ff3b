"""A step's sums. Each is an op that calls back into Python, where the group adds it up."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from launcher.collectives.group import Group
from launcher.collectives.on_devices import TOKEN, DeviceSums
from launcher.internals import tensorflow as internals
from launcher.partition.graph import Tensor
from launcher.partition.resharding import Resharder
from launcher.records.op_names import SUM_EVENT, SUM_NAME

_group: Group | None = None
_after_first_sum: list[Callable[[], object]] = []


def all_reduce(into: Resharder, vector: Tensor) -> Tensor:
    node = into.node("EagerPyFunc", [vector], token=TOKEN, Tout=[vector.dtype])
    node.name, node.device = SUM_NAME, "/device:CPU:0"
    return node.outputs[0]


@contextlib.contextmanager
def summing_over(group: Group, after_first_sum: Callable[[], object] | None = None) -> Iterator[None]:
    """Has steps sum over this group. Outside the block, a sum returns its input.

    The workers have just met when `after_first_sum` is called, so a collective there holds none of them up.
    """
    global _group
    _group, _after_first_sum[:] = group, [after_first_sum] if after_first_sum else []
    try:
        yield
    except tf.errors.OpError as error:
        if group.on_devices and "Collective ops is aborted by" in error.message:
            group.is_broken = True
        raise
    finally:
        _group, _after_first_sum[:] = None, []


def on_devices() -> DeviceSums | None:
    return _group.on_devices if _group else None


def _sum(vector: Any) -> Any:
    own = internals.view(vector)
    if not (_group and len(own)):
        return vector
    total, out = internals.empty(len(own), vector.dtype)
    with tf.profiler.experimental.Trace(SUM_EVENT, bytes=own.nbytes):
        _group.all_reduce(own, out)
    if _after_first_sum:
        _after_first_sum.pop()()
    return total


_registered = internals.register_callback(TOKEN, _sum)
