"""Train a stacked character-level LSTM, each layer on its own task, and let it write.

It checkpoints as it goes, so with `restarts:` in the spec a lost task costs seconds, not the run.
"""

import argparse
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.progress import track

import launcher
from launcher import recurrent

LAYERS, UNITS, BATCH, LENGTH = 2, 128, 32, 48
v1 = tf.compat.v1


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        without_tables = re.sub(r"[-+=*|]{3,}|\|", " ", " ".join(topics.values()))
        return " ".join(without_tables.split())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path}: {error}. --text needs a text file, saved as UTF-8.")
    if len(text) < 20 * LENGTH or "\0" in text:
        sys.exit(f"{path}: --text needs at least {20 * LENGTH} characters of text, saved as UTF-8.")
    return text


def windows(ids: Any, seed: int, count: int) -> Any:
    """[LENGTH + 1, count] characters. The seed alone picks them, so the step is the position in the data."""
    starts = np.random.default_rng(seed).integers(len(ids) - LENGTH, size=count)
    return ids[starts + np.arange(LENGTH + 1)[:, None]]


class Model:
    """The input on the first task, the layers on the next ones, then the loss, wrapping round if need be."""

    def __init__(self, alphabet_size: int, steps: int) -> None:
        devices = launcher.devices()
        places = [devices[index % len(devices)] for index in range(LAYERS + 2)]
        v1.set_random_seed(0)
        with tf.device(places[0]):
            self.ids, self.targets = (v1.placeholder(tf.int32, [LENGTH, None]) for _ in range(2))
            self.step = v1.train.create_global_step()
            embedding = tf.Variable(tf.random.normal([alphabet_size, 32]), name="embedding").read_value()
            x = tf.gather(embedding, self.ids)
        lstm = recurrent.LSTM(32, [UNITS] * LAYERS, places[1:-1], seed=0)
        outputs, _ = lstm(x)
        with tf.device(places[-1]), tf.name_scope("output"):
            kernel = tf.Variable(tf.random.normal([UNITS, alphabet_size], stddev=0.05), name="kernel")
            bias = tf.Variable(tf.zeros([alphabet_size]), name="bias")
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(self.targets, outputs @ kernel + bias)
            self.loss = tf.reduce_mean(losses, name="loss")
        optimizer = v1.train.AdamOptimizer(v1.train.cosine_decay(0.01, self.step, steps))
        # Without colocation, the gradients of the embedding and the loss would be computed on the first task.
        self.train = optimizer.minimize(self.loss, self.step, colocate_gradients_with_ops=True, name="train")

        # The same layers again, a character at a time, to write with.
        self.last_id = v1.placeholder(tf.int32, [])
        self.state_in = v1.placeholder(tf.float32, [LAYERS, 2, 1, UNITS])
        state = [tf.unstack(layer) for layer in tf.unstack(self.state_in)]
        outputs, state = lstm(embedding[None, None, self.last_id], state)
        self.state_out = tf.identity(state, name="state")
        with tf.device(places[-1]):
            self.logits = tf.add(outputs[0] @ kernel, bias, name="logits")

    def feed(self, window: Any) -> dict[Any, Any]:
        return {self.ids: window[:-1], self.targets: window[1:]}

    def write(self, session: Any, first: int, count: int) -> list[int]:
        random, written = np.random.default_rng(0), [first]
        state = np.zeros(self.state_in.shape)
        for _ in range(count):
            feed = {self.last_id: written[-1], self.state_in: state}
            logits, state = session.run([self.logits, self.state_out], feed)
            written.append(int(np.argmax(logits[0] / 0.6 + random.gumbel(size=logits.shape[-1]))))
        return written[1:]


def save(session: Any, path: Path) -> None:
    """Through this process, so tasks need no shared disk. The rename makes it whole or not at all."""
    with open(path.with_suffix(".partial"), "wb") as file:
        np.savez(file, *session.run(v1.global_variables()))
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def restore(session: Any, path: Path) -> None:
    with np.load(path) as stored:
        values = dict(zip(v1.global_variables(), stored.values(), strict=True))
    session.run(
        [each.initializer for each in values], {each.initializer.inputs[1]: values[each] for each in values}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=300, metavar="N")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="default: in the run folder")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    checkpoint = args.checkpoint or Path(os.environ.get("LAUNCH_RUN_DIR", "."), "char_lstm.npz")
    code_points = np.frombuffer(read_text(args.text).encode("utf-32-le"), np.uint32)
    alphabet, ids, counts = np.unique(code_points, return_inverse=True, return_counts=True)
    train, held_out = np.split(ids, [len(ids) * 9 // 10])
    signals = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))

    with tf.Graph().as_default(), launcher.session() as session:
        model = Model(len(alphabet), args.steps)
        if checkpoint.exists():
            restore(session, checkpoint)
            print(f"resuming at step {session.run(model.step)}")
        else:
            session.run(v1.global_variables_initializer())
        saved, steps = time.monotonic(), range(session.run(model.step), args.steps)
        for step in track(steps, "training", console=Console(stderr=True), refresh_per_second=2):
            with launcher.span("step", items=BATCH * LENGTH):
                loss, _ = session.run([model.loss, model.train], model.feed(windows(train, step, BATCH)))
            launcher.record(loss=loss)
            if signals or step == steps[-1] or time.monotonic() - saved > 2:
                save(session, checkpoint)
                saved = time.monotonic()
            if signals:
                sys.exit(f"stopped after step {step + 1}; go on with --checkpoint {checkpoint}")
        loss = session.run(model.loss, model.feed(windows(held_out, 0, 256)))
        sample = "".join(map(chr, alphabet[model.write(session, ids[0], 200)]))

    entropy = -np.sum(counts / len(ids) * np.log(counts / len(ids)))
    print(f"held-out loss {loss:.6f} nats a character; unigram entropy {entropy:.4f}")
    print("sample:", "".join(c if c.isprintable() or c == "\n" else " " for c in sample))


if __name__ == "__main__":
    main()
