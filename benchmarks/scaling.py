"""What a step costs with more workers than this machine can run. scaling.py [JOB...]

One worker's share of the real step runs here on one core, with sums that are counted and not sent.
"""

import os
import sys
import time
from typing import Any

import keras
import tensorflow as tf
from measure import HERE

from launcher.collectives import in_graph
from launcher.data_parallel import pipeline
from launcher.data_parallel.program import Place
from launcher.data_parallel.step import Step
from launcher.partition.messages import Transport

sys.path.insert(0, str(HERE / "workloads"))
import ordinary_jobs

ROWS, WORKERS = 32, (4, 16, 64)  # The rows are one worker's.
JOBS = sys.argv[1:] or ["convnet", "photos", "text", "wide", "batch norm", "gru"]


class Counting:
    """Stands in for the group."""

    on_devices, bytes_summed, messages = None, 0, 0

    def all_reduce(self, vector: Any, out: Any) -> None:
        self.bytes_summed, self.messages = self.bytes_summed + vector.nbytes, self.messages + 1
        out[:] = vector


def one_share(model: Any, rows: Any, count: int, workers: int) -> tuple[Any, float]:
    """The sums and the CPU seconds of a worker that has `count` rows."""
    batch, total = tuple(each[:count] for each in rows), count * workers
    concrete = ordinary_jobs.traced_step(model, batch, total)
    step = Step(concrete, Transport(in_graph.all_reduce))
    arguments, variant = (
        step.arguments([*batch, *concrete.captured_inputs]),
        step.variant(tuple(step.inputs.batched), total),
    )
    times = []
    for _ in range(7):
        group: Any = Counting()
        with in_graph.summing_over(group):
            began = time.process_time()
            step.run(variant, Place(0, count, total, 0, workers), arguments)
            times.append(time.process_time() - began)
    return group, min(times)


def row_bytes(data: Any) -> float:
    """What the lead sends for one row that no worker has kept."""
    moved = pipeline.split(data)
    batch = [each.numpy() for each in next(iter(moved.raw if moved else data))]
    total: int = sum(sum(map(len, each)) if each.dtype.hasobject else each.nbytes for each in batch)
    return total / len(batch[0])


os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
tf.config.threading.set_intra_op_parallelism_threads(1)
for job in JOBS:
    model, data = ordinary_jobs.made(job)
    model.compile(keras.optimizers.Adam(0.0), ordinary_jobs.loss_of, metrics=["accuracy"])
    model.train_on_batch(*(rows := next(iter(data.unbatch().batch(5 * ROWS)))))
    # What 32 more rows add to one process's step is the part of a share that is not repeated.
    on_rows_s = (one_share(model, rows, 5 * ROWS, 1)[1] - one_share(model, rows, ROWS, 1)[1]) / 4
    sent = row_bytes(data) * ROWS
    for workers in WORKERS:
        sums, seconds = one_share(model, rows, ROWS, workers)
        ring = 2 * sums.bytes_summed * (workers - 1) / workers
        lead = ring + sent * (workers - 1)
        print(
            f"{job:<11}{workers:>3} workers: {sums.messages} sums; a worker sends {ring / 1e6:.2f} MB, "
            f"the lead {lead / 1e6:.2f} MB; a share takes {seconds * 1000:.1f} ms, "
            f"of which {max(0, 1 - on_rows_s / seconds):.0%} is repeated"
        )
