"""Session graphs with no devices of their own: uneven towers, an unrolled LSTM, a chain, and a tiny step."""

import sys
from typing import Any

import numpy as np
import tensorflow as tf

import launcher

v1 = tf.compat.v1
v1.disable_eager_execution()
v1.set_random_seed(0)
SHAPE, STEPS = sys.argv[1], int(sys.argv[2])


def dense(x: Any, units: int, name: str) -> Any:
    with v1.variable_scope(name, reuse=v1.AUTO_REUSE):
        return x @ v1.get_variable("kernel", [x.shape[1], units]) + v1.get_variable("bias", [units])


def stack(x: Any, depth: int, units: int) -> Any:
    for layer in range(depth):
        x = tf.tanh(dense(x, units, f"layer{layer}"))
    return x


def towers(x: Any, depths: list[int], units: int) -> Any:
    ends = []
    for tower, depth in enumerate(depths):
        with v1.variable_scope(f"tower{tower}"):
            ends.append(dense(stack(x, depth, units), 16, "out"))
    return tf.concat(ends, 1)


def lstm(x: Any, units: int = 192, steps: int = 24) -> Any:
    states = [(tf.zeros([x.shape[0], units]),) * 2] * 4
    for step in tf.split(x, steps, 1):
        for layer, (h, c) in enumerate(states):
            with v1.variable_scope(f"lstm{layer}"):
                step = step if layer else dense(step, units, "embed")
                i, f, g, o = tf.split(dense(tf.concat([step, h], 1), 4 * units, "gates"), 4, 1)
                c = tf.sigmoid(f + 1) * c + tf.sigmoid(i) * tf.tanh(g)
                step = tf.sigmoid(o) * tf.tanh(c)
            states[layer] = step, c
    return step


def forked(x: Any) -> Any:
    """Parting the branches shares the work more evenly than parting off the side, and sends far more."""
    stem, ends = tf.tanh(dense(x, 512, "stem")), []
    for name, given, depth in (("left", stem, 7), ("right", stem, 7), ("side", x, 4)):
        with v1.variable_scope(name):
            ends.append(dense(stack(given, depth, 512), 4, "out"))
    return tf.concat(ends, 1)


rows = {"lstm": 128, "tiny": 8}.get(SHAPE, 512)
x, y = v1.placeholder(tf.float32, [rows, 48]), v1.placeholder(tf.float32, [rows, 1])
features = {
    "towers": lambda: towers(x, [7, 2, 5, 3, 3], 512),
    "lstm": lambda: lstm(x),
    "chain": lambda: stack(x, 12, 512),
    "tiny": lambda: towers(x, [2, 2], 16),
    "forked": lambda: forked(x),
}[SHAPE]()
loss = tf.reduce_mean((dense(features, 1, "head") - y) ** 2)
train = v1.train.GradientDescentOptimizer(0.01).minimize(loss)

data = np.random.default_rng(0).normal(size=(rows, 48))
with launcher.session() as session:
    session.run(v1.global_variables_initializer())
    for _ in range(STEPS):
        value, _ = session.run([loss, train], {x: data, y: data[:, :1] * data[:, 1:2]})
print(f"loss {value:.6f}")
