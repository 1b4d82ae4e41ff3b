"""A loop under MultiWorkerMirroredStrategy."""

import time
from typing import Any

import tensorflow as tf
from planting import CAUSE, DELAY_S, ROWS, STEPS, WIDTH, dataset

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rows = {"small_batches": 4, "none": 16 * ROWS}.get(CAUSE, ROWS)
with strategy.scope():
    weights = [tf.Variable(tf.random.normal([WIDTH, WIDTH], stddev=0.05)) for _ in range(3)]


def replica_step(x: Any) -> Any:
    with tf.GradientTape() as tape:
        for each in weights:
            x = tf.tanh(x @ each)
        loss = tf.reduce_mean(x**2)
    return tf.distribute.get_replica_context().all_reduce("MEAN", tape.gradient(loss, weights))


step = tf.function(lambda batch: strategy.run(replica_step, (batch[0],)))
batches = iter(strategy.distribute_datasets_from_function(lambda _: dataset(rows)))
for _ in range(STEPS):
    step(next(batches))
    time.sleep(DELAY_S * (CAUSE == "late_worker") * strategy.cluster_resolver.task_id)
