"""Steps that a ClusterCoordinator hands to its workers."""

from typing import Any

import tensorflow as tf
from planting import CAUSE, ROWS, STEPS, WIDTH

strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    weights = tf.Variable(tf.random.normal([WIDTH, 64], stddev=0.05))
    count = tf.Variable(0, dtype=tf.int64)


def step(numbers: Any) -> Any:
    if CAUSE == "counter":
        return count.assign_add(next(numbers))
    x = tf.random.normal([16 * ROWS, WIDTH])
    return weights.assign_sub(1e-6 * tf.transpose(x) @ (x @ weights))[0, 0]


numbers = iter(coordinator.create_per_worker_dataset(lambda: tf.data.Dataset.range(3).repeat()))
function = tf.function(step)
for _ in range(STEPS):
    coordinator.schedule(function, args=(numbers,))
coordinator.join()
