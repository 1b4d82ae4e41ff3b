"""A Keras script for one machine, whose two towers `launch place` can put on two tasks.

Each tower reads a stretch of Python's manual, and they learn whether the second follows the first.
"""

import argparse
from pydoc_data.topics import topics

import keras
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--units", type=int, default=512)
parser.add_argument("--batch", type=int, default=1024)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()
keras.utils.set_random_seed(0)

LENGTH, ROWS = 16, 20 * args.batch
text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)
stretches = np.lib.stride_tricks.sliding_window_view(text.astype("int32"), LENGTH)
starts, strangers = np.random.randint(len(stretches) - LENGTH, size=(2, ROWS))
follows = np.random.randint(2, size=ROWS)
pairs = [stretches[starts], stretches[np.where(follows, starts + LENGTH, strangers)]]


def tower(name: str) -> keras.Model:
    hidden = [keras.layers.Dense(args.units, "relu") for _ in range(5)]
    layers = [keras.layers.Embedding(128, 16), keras.layers.Flatten(), *hidden, keras.layers.Dense(32)]
    return keras.Sequential(layers, name=name)


first, second = (keras.Input((LENGTH,), dtype="int32") for _ in range(2))
score = keras.layers.Dot(1)([tower("before")(first), tower("after")(second)])
model = keras.Model([first, second], score)
model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
model.fit(pairs, follows, batch_size=args.batch, epochs=args.epochs, verbose=2)
