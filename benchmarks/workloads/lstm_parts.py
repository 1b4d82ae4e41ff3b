"""The GFLOP/s of each part of a 512-unit LSTM's step, as JSON. Run it on one core."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from launcher.recurrent import cells, products, scan

STEPS, BATCH, UNITS, CHUNKS = 16, 32, 512, 4
CHUNK_GIGAFLOP = 2 * STEPS * BATCH * UNITS * 4 * UNITS / 1e9

scans = scan.scans(cells.of("lstm", False), False, False)
weights = tf.random.normal([UNITS, 4 * UNITS], stddev=0.03)
matrix, bias = products.LoopMatrix(weights, tf.transpose(weights)), tf.zeros([4 * UNITS])
x, state = tf.random.normal([STEPS, BATCH, UNITS]), [tf.zeros([BATCH, UNITS])] * 2
projected = products.for_each_step(x, weights)
y, last, history = scans.forward(x, None, state, [weights, bias, matrix])
rows, d_rows = tf.reshape(x, [-1, UNITS]), tf.reshape(projected, [-1, 4 * UNITS])
large = np.tile(rows.numpy(), (CHUNKS, 1)), weights.numpy()
layer, sequence = torch.nn.LSTM(UNITS, UNITS), torch.randn(CHUNKS * STEPS, BATCH, UNITS, requires_grad=True)
total = layer(sequence)[0].sum()

# Each with its number of a chunk's products.
parts: dict[str, tuple[Callable[[], Any], int]] = {
    "one large product: NumPy": (lambda: large[0] @ large[1], CHUNKS),
    "one large product: TensorFlow": (lambda: tf.matmul(large[0], weights), CHUNKS),
    "projecting inputs": (lambda: products.for_each_step(x, weights), 1),
    "the forward loop": (lambda: scans._compiled_recurrence(projected, None, state, bias, [matrix]), 1),
    "the backward loop": (lambda: scans.backward(y, None, last, history, matrix), 1),
    "the inputs' gradient": (lambda: scan.input_gradient(projected, weights), 1),
    "a weight's gradient": (lambda: products.weight_gradient(rows, d_rows), 1),
    "PyTorch forward": (lambda: layer(sequence), 2 * CHUNKS),
    "PyTorch backward": (lambda: total.backward(retain_graph=True), 4 * CHUNKS),
}
seconds: dict[str, list[float]] = {name: [] for name in parts}
for _ in range(15):
    for name, (call, _count) in parts.items():
        began = time.perf_counter()
        call()
        seconds[name].append(time.perf_counter() - began)
print(
    json.dumps(
        {
            name: count * CHUNK_GIGAFLOP / statistics.median(seconds[name])
            for name, (_, count) in parts.items()
        }
    )
)
