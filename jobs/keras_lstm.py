"""A character-level LSTM in plain Keras, on Python's own manual.  launch -n 2 jobs/keras_lstm.py"""

import argparse
import re
from pydoc_data.topics import topics

import keras
import numpy as np

LENGTH = 40

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--characters", type=int, default=400_000, help="how much of the text to use")
args = parser.parse_args()

text = " ".join(re.sub(r"[-+=*|]{3,}|\|", " ", " ".join(topics.values())).split())[: args.characters]
alphabet, ids = np.unique(list(text), return_inverse=True)
windows = np.lib.stride_tricks.sliding_window_view(ids, LENGTH + 1)[::LENGTH]

model = keras.Sequential(
    [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(len(alphabet), 32),
        keras.layers.LSTM(128, return_sequences=True),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(len(alphabet)),
    ]
)
model.compile(
    keras.optimizers.Adam(0.01),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
history = model.fit(windows[:, :-1], windows[:, 1:], batch_size=128, epochs=args.epochs, validation_split=0.1)

shares = np.bincount(ids) / len(ids)
print(
    f"held-out loss {history.history['val_loss'][-1]:.2f} nats a character; "
    f"counting letters gives {-(shares * np.log(shares)).sum():.2f}"
)
