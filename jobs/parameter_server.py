"""Asynchronous training with ParameterServerStrategy. Only the chief runs this; the rest are servers."""

from typing import Any

import tensorflow as tf

strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    weights = tf.Variable(tf.zeros([2, 1]))


def step() -> Any:
    x = tf.random.normal([64, 2])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(x @ weights - x @ [[2.0], [-3.0]]))
    weights.assign_sub(0.05 * tape.gradient(loss, weights))
    return loss


compiled_step = tf.function(step)
for _ in range(200):
    coordinator.schedule(compiled_step)
coordinator.join()
print("learnt y = {:.2f} a {:+.2f} b".format(*weights.numpy().ravel()))
