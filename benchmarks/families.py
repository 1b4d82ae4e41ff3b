"""How close each family of models comes to one process on two workers, and how much of its work they share.

Usage: families.py [NAME ...], where `pass` stands for the time that the pass takes on ResNet50.
"""

import statistics
import sys
import time
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from measure import HERE, verdict
from model_families import FAMILIES, ROWS

from launcher.data_parallel.step import Step
from launcher.partition.messages import Transport

sys.path.append(str(HERE.parent / "tests"))
from simulated_workers import Workers  # type: ignore[import-not-found]

TOLERANCE = 1e-4


class Comparison(NamedTuple):
    shared_share: float
    on_workers: float
    nudged: float  # one process against itself, with its inputs moved by their last bit


def compare(name: str, dtype: str) -> Comparison:
    keras.utils.clear_session()
    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    keras.utils.set_random_seed(0)
    step, batch = FAMILIES[name]()
    workers = Workers(step, (batch,), cuts=(3 / ROWS,), dynamic=True)
    variables = workers.step.variables
    before = {at: each.numpy() for at, each in variables.items()}

    def alone(given: Any) -> tuple[Any, dict[int, Any]]:
        for at, each in variables.items():
            each.assign(before[at])
        outputs = tf.nest.flatten(workers.concrete(tuple(map(tf.constant, given))))
        return outputs, {at: each.numpy() for at, each in variables.items()}

    def difference(outputs: Any, after: dict[int, Any]) -> float:
        """The worst of the losses, the change in the weights, and the change in all other variables."""
        groups = [[(np.asarray(outputs), np.asarray(losses), 0)]]
        for trainable in (True, False):
            own = (at for at, each in variables.items() if each.trainable == trainable)
            groups.append([(np.asarray(after[at]), wanted[at], before[at]) for at in own])
        return float(np.max([_relative(group) for group in groups]))

    found = workers((batch,))
    losses, wanted = alone(batch)
    nudged = [np.nextafter(each, np.inf) if each.dtype == dtype else each for each in batch]
    worst = np.max([difference(*each) for each in zip(found, workers.copies, strict=True)])
    return Comparison(workers.outcome.shared_share, float(worst), difference(*alone(nudged)))


def _relative(group: list[tuple[Any, Any, Any]]) -> float:
    """The norm of the error over that of the change, for triples of found, wanted and before."""
    error = change = 0.0
    for found, wanted, before in group:
        if wanted.dtype.kind == "f":
            error += np.square(found - wanted, dtype=float).sum()
            change += np.square(wanted - before, dtype=float).sum()
        elif not np.array_equal(found, wanted):
            return np.inf
    return float(np.sqrt(error and error / change))


def seconds_of_pass() -> float:
    """CPU time from a traced step to a loaded program. It is traced anew, since reading fills caches."""
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    step, batch = FAMILIES["ResNet50"]()
    specs = tuple(tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in batch)
    concrete = tf.function(step).get_concrete_function(specs)
    transport = Transport(
        lambda into, vector: into.op("CollectiveReduceV2", vector, 2, 1, 1, [], merge_op="Add", final_op="Id")
    )
    began = time.process_time()
    shared = Step(concrete, transport)
    total, with_rows = shared.rows(shared.arguments([*map(tf.constant, batch), *concrete.captured_inputs]), 2)
    shared.variant(with_rows, total)
    return time.process_time() - began


def main(names: list[str]) -> None:
    # Grappler would take most of the time, for graphs that run once.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    for name in names:
        if name == "pass":
            seconds = statistics.median(seconds_of_pass() for _ in range(3))
            verdict("Seconds that the pass adds to ResNet50's first step", seconds, at_most=3)
            continue
        last = first = compare(name, "float32")
        line = f"{name:<18} shared {first.shared_share:.2%}, differs by {first.on_workers:.0e}"
        if not first.on_workers <= TOLERANCE:
            last = compare(name, "float64")
            line += f", nudged by {first.nudged:.0e}, in float64 by {last.on_workers:.0e}"
        is_met = first.shared_share >= 0.95 and last.on_workers <= TOLERANCE
        print(f"{line}: {'met' if is_met else 'MISSED'}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*FAMILIES, "pass"])
