"""Train a character-level lemmatiser, with its GRU encoder on one task and its decoder on another."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import word_pairs
from rich.console import Console
from rich.progress import track

import launcher
from launcher import recurrent

BATCH = 64
v1 = tf.compat.v1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pairs", type=Path, metavar="FILE", help="lines of word,lemma; default: made by rule")
parser.add_argument("--steps", type=int, default=900, metavar="N")
args = parser.parse_args()
if args.steps < 1:
    parser.error("--steps must be at least 1")
try:
    pairs = word_pairs.read(args.pairs) if args.pairs else word_pairs.by_rule()
except ValueError as error:
    sys.exit(str(error))

alphabet = ["", "", "", *sorted(set("".join(word + lemma for word, lemma in pairs)))]  # padding, start, end
id_of = {character: index for index, character in enumerate(alphabet)}


def to_ids(texts: tuple[str, ...]) -> Any:
    """All of one length, since the layers are compiled anew for each shape."""
    longest = max(map(len, texts))
    return np.array(
        [[id_of[character] for character in text] + [0] * (longest - len(text)) for text in texts]
    )


words, lemmas = map(to_ids, zip(*pairs, strict=True))
random = np.random.default_rng(0)
held_out, train = np.split(random.permutation(len(pairs)), [min(1000, len(pairs) // 10)])

with tf.Graph().as_default(), launcher.session() as session:
    devices = launcher.devices()
    encoder_device, decoder_device = devices[0], devices[1 % len(devices)]
    model = recurrent.Seq2Seq(len(alphabet), 128, encoder_device, decoder_device, seed=0)
    source, target = (v1.placeholder(tf.int32, [None, ids.shape[1]]) for ids in (words, lemmas))
    step = v1.train.create_global_step()
    with tf.device(decoder_device):
        loss = tf.identity(model.loss(source, target), name="loss")
        best = tf.identity(model.beam(source, width=4, max_length=lemmas.shape[1] + 1)[0][:, 0], name="best")
    optimizer = v1.train.AdamOptimizer(v1.train.cosine_decay(0.01, step, args.steps))
    update = optimizer.minimize(loss, step, name="train")

    session.run(v1.global_variables_initializer())
    for _ in track(range(args.steps), "training", console=Console(stderr=True), refresh_per_second=2):
        batch = random.choice(train, BATCH)
        with launcher.span("step", items=BATCH):
            launcher.record(
                loss=session.run([loss, update], {source: words[batch], target: lemmas[batch]})[0]
            )
    guesses = [
        "".join(alphabet[index] for index in ids) for ids in session.run(best, {source: words[held_out]})
    ]

tested = [(*pairs[index], guess) for index, guess in zip(held_out, guesses, strict=True)]
for word, lemma, guess in tested[:10]:
    print(f"{word!r} -> {guess!r}", "" if guess == lemma else f"(should be {lemma!r})")
right = sum(lemma == guess for _, lemma, guess in tested)
print(f"held-out accuracy {right / len(tested):.1%} ({right} of {len(tested)} pairs)")
