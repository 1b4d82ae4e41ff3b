"""Prints the median step of `fit` for each model, as JSON. keras_models.py WORKERS [--strategy] [MODEL...]"""

import contextlib
import json
import statistics
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf
from model_shapes import CLASSES, EPOCHS, MODELS, ROWS_EACH

keras = tf.keras
workers = int(sys.argv[1])
strategy = tf.distribute.MultiWorkerMirroredStrategy() if "--strategy" in sys.argv else None


def step_ms(name: str) -> float:
    shape, widths, steps = MODELS[name]
    with strategy.scope() if strategy else contextlib.nullcontext():
        if name == "lstm":
            hidden = [keras.layers.LSTM(widths[0], return_sequences=True), keras.layers.LSTM(widths[1])]
        else:
            hidden = [keras.layers.Dense(width, "relu") for width in widths]
        model = keras.Sequential([keras.Input(shape), *hidden, keras.layers.Dense(CLASSES)])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rows, random = ROWS_EACH * workers * steps, np.random.default_rng(0)
    x, y = random.standard_normal((rows, *shape), np.float32), random.integers(CLASSES, size=rows)
    ends: list[float] = []

    def note_time(*_: Any) -> None:
        ends.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_end=note_time)
    model.fit(x, y, batch_size=ROWS_EACH * workers, epochs=EPOCHS, verbose=0, callbacks=[clock])
    return float(statistics.median(np.diff(ends)) / steps * 1000)


print(json.dumps({name: step_ms(name) for name in [each for each in sys.argv if each in MODELS] or MODELS}))
