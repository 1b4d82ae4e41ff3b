"""Synchronous training with MultiWorkerMirroredStrategy. Plain TensorFlow: it reads TF_CONFIG."""

from typing import Any

import tensorflow as tf

BATCH = 256

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input([2]), layers.Dense(64, "tanh"), layers.Dense(1)])
    optimizer = tf.keras.optimizers.Adam(0.02)


def learn_to_multiply() -> Any:
    x = tf.random.uniform([BATCH // strategy.num_replicas_in_sync, 2], -1, 1)
    with tf.GradientTape() as tape:
        errors = tf.square(model(x)[:, 0] - x[:, 0] * x[:, 1])
        loss = tf.nn.compute_average_loss(errors, global_batch_size=BATCH)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


def step() -> Any:
    return strategy.reduce("SUM", strategy.run(learn_to_multiply), axis=None)


compiled_step = tf.function(step)
losses = [float(compiled_step()) for _ in range(200)]
print(f"{strategy.num_replicas_in_sync} replicas: the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}")
