"""peer_lstm.py keras|torch UNITS INPUTS BATCH LENGTH STEPS: the p50, in ms, of stacked_lstm.py's step."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

units, inputs, batch, length, steps = map(int, sys.argv[2:])


def keras_step() -> Callable[[], Any]:
    import tensorflow as tf

    layers = [tf.keras.layers.LSTM(units, return_sequences=True) for _ in range(2)]
    model = tf.keras.Sequential([tf.keras.Input([length, inputs], batch), *layers])
    optimizer = tf.keras.optimizers.SGD(0.5)
    x, target = tf.random.normal([batch, length, inputs]), tf.random.uniform([batch, length, units])

    def step() -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.math.squared_difference(model(x), target))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    compiled: Callable[[], Any] = tf.function(step)
    return compiled


def torch_step() -> Callable[[], Any]:
    import torch

    model = torch.nn.LSTM(inputs, units, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    x, target = torch.randn(length, batch, inputs), torch.rand(length, batch, units)

    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x)[0], target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


call, seconds = {"keras": keras_step, "torch": torch_step}[sys.argv[1]](), []
for _ in range(steps):
    began = time.perf_counter()
    float(call())
    seconds.append(time.perf_counter() - began)
print(1000 * statistics.median(seconds[1:]))
