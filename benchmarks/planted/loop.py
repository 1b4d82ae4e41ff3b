"""A loop of the script's own. A third argument is eager, span, outside or inside (of a tf.function)."""

import contextlib
import sys
from typing import Any

import keras
import tensorflow as tf
from planting import CAUSE, STEPS, after_step, dataset, model

import launcher

way = sys.argv[3]
net, optimizer = model(keras), keras.optimizers.SGD(0.001)


def step(x: Any, y: Any, scale: float = 1) -> Any:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((net(x) - y) ** 2) * scale
    optimizer.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
    return loss


if way == "inside":
    batches, whole_step = iter(dataset()), tf.function(lambda batches: step(*next(batches)))
    for _ in range(STEPS):
        launcher.record(loss=whole_step(batches))
        after_step()
else:
    call = tf.function(step) if way == "outside" else step
    for number, (x, y) in enumerate(dataset()):
        with launcher.span("step") if way == "span" else contextlib.nullcontext():
            launcher.record(loss=call(x, y, 1 / (1 + number * (CAUSE == "python_number"))))
        after_step()
