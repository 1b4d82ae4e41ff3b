"""What the programs here share. Each is run as `PROGRAM.py CAUSE SEED`, and the seed picks its sizes."""

import random
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf

CAUSE = sys.argv[1]
_dice = random.Random(int(sys.argv[2]))
WIDTH, ROWS = _dice.choice([384, 512, 640]), _dice.choice([192, 256, 320])
STEPS, DELAY_S = _dice.randint(40, 60), _dice.uniform(0.1, 0.15)
X = np.random.default_rng(int(sys.argv[2])).normal(size=(ROWS, WIDTH)).astype("float32")
Y = X[:, :1]


def dataset(rows: int = ROWS) -> Any:
    def load(number: Any) -> Any:
        time.sleep(DELAY_S * (CAUSE == "slow_input"))
        return np.resize(X, (rows, WIDTH)) * (np.nan if CAUSE == "nan" and number == 17 else 1)

    def pair(number: Any) -> Any:
        x = tf.ensure_shape(tf.numpy_function(load, [number], tf.float32), (rows, WIDTH))
        return x, x[:, :1]

    return tf.data.Dataset.range(STEPS).map(pair)


def after_step() -> None:
    if CAUSE == "sleep":
        time.sleep(DELAY_S)
    if CAUSE == "slow_python":
        sorted(_dice.random() for _ in range(300_000))


def model(keras: Any) -> Any:
    layers = [keras.layers.Dense(WIDTH, "relu") for _ in range(3)]
    return keras.Sequential([keras.Input((WIDTH,)), *layers, keras.layers.Dense(1)])
