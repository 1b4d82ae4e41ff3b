"""Keras's fit. A third argument names the package: keras or tf_keras."""

import importlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from planting import CAUSE, DELAY_S, ROWS, STEPS, X, Y, after_step, dataset, model

keras = importlib.import_module(sys.argv[3])


def generate() -> Iterator[Any]:
    for _ in range(STEPS):
        time.sleep(DELAY_S)
        yield X, Y


callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_step())]
for _ in range(2 if CAUSE == "two_models" else 1):
    net = model(keras)
    net.compile("adam", "mse")
    if CAUSE in ("arrays", "two_models", "small_batches", "large_batches"):
        rows = {"small_batches": 16, "large_batches": 32 * ROWS}.get(CAUSE, ROWS)
        x = np.resize(X, (10 * rows, X.shape[1]))
        net.fit(x, x[:, :1], batch_size=rows, epochs=STEPS // 10, validation_split=0.2, verbose=2)
    else:
        net.fit(generate() if CAUSE == "generator" else dataset(), callbacks=callbacks, verbose=2)
