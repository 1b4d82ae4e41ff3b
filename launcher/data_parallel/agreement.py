"""Comparing the workers' variables with the lead's, and making them equal."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.collectives.group import Group
from launcher.internals import tensorflow as internals

_WORTH_AN_OP = 1 << 15  # elements; TensorFlow hashes faster than zlib, but takes longer to call
_ROUNDING = 1e-4  # of a variable's largest element, or of 1; unlike CPUs round differently


class DisagreementError(RuntimeError):
    pass


def broadcast_and_compare(group: Group, variables: Sequence[Any]) -> dict[int, tuple[int, float]]:
    """Gives all workers the lead's values.

    For each variable that differed by more than rounding, returns the farthest rank and its distance.
    """
    checksums = group.all_gather_ints([_fingerprint(each.read_value()) for each in variables])
    if not (unequal := np.flatnonzero((checksums != checksums[0]).any(0)).tolist()):
        return {}
    values = group.broadcast([internals.view(variables[at].read_value()) for at in unequal * group.is_lead])
    distances = [0.0] * len(unequal)
    for index, (at, value) in enumerate(zip(unequal, values, strict=True)):
        if checksums[group.rank, at] != checksums[0, at]:
            distances[index] = _distance(internals.view(variables[at].read_value()), value)
            tf.raw_ops.AssignVariableOp(resource=variables[at].handle, value=tf.constant(value))
    table = np.array(group.all_gather(distances))
    return {
        at: (int(each.argmax()), each.max()) for at, each in zip(unequal, table.T, strict=True) if each.any()
    }


def describe(group: Group, name: str, rank: int, distance: float) -> str:
    return f"the variable '{name}' on {group.names[rank]} differs from the lead's by {distance:.3g}"


def _fingerprint(tensor: Any) -> int:
    if tensor.shape.num_elements() >= _WORTH_AN_OP:
        tensor = tf.fingerprint(tf.reshape(tensor, [1, -1]))
    return zlib.crc32(internals.view(tensor).tobytes())


def _distance(own: Any, leads: Any) -> float:
    """The largest difference between two values of a variable, or 0 if rounding explains it."""
    if own.shape != leads.shape:
        return np.inf
    is_exact = own.dtype.kind in "biu"
    tolerance = 0 if is_exact else _ROUNDING if own.dtype.itemsize > 2 else 100 * _ROUNDING
    own, leads = (each.astype(complex if each.dtype.kind == "c" else float) for each in (own, leads))
    with np.errstate(all="ignore"):
        gaps = np.where((own == leads) | (np.isnan(own) & np.isnan(leads)), 0, np.abs(own - leads))
    distance = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
    scale = np.abs(leads[np.isfinite(leads)]).max(initial=1)
    return distance if distance > tolerance * scale else 0
