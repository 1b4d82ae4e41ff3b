"""Two Keras layers side by side on two tasks, in a tf.function."""

import json
import os
from typing import Any

import keras
import tensorflow as tf
from planting import CAUSE, ROWS, STEPS, WIDTH

tf.config.experimental_connect_to_cluster(
    tf.train.ClusterSpec(json.loads(os.environ["TF_CONFIG"])["cluster"])
)
is_cured = CAUSE == "none"
towers = []
for index in range(2):
    device = f"/job:local/task:{index}"
    layer, optimizer = keras.layers.Dense(WIDTH, "tanh", name=f"tower{index}"), keras.optimizers.Adam()
    with tf.device(device if is_cured else None):
        layer.build((None, WIDTH))
        optimizer.build(layer.trainable_variables)
    towers.append((device, layer, optimizer))


def step() -> Any:
    losses = []
    for device, layer, optimizer in towers:
        with tf.device(device), tf.GradientTape() as tape:
            losses.append(loss := tf.reduce_mean(layer(tf.random.normal([8 * ROWS, WIDTH])) ** 2))
        weights = [each.value for each in layer.trainable_variables]
        gradients = tf.gradients(loss, weights) if is_cured else tape.gradient(loss, weights)
        with tf.device(device if is_cured else None):
            optimizer.apply(gradients, layer.trainable_variables)
    return tf.add_n(losses)


function = tf.function(step)
for _ in range(STEPS):
    float(function())
