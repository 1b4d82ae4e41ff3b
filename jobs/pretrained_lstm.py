"""Run a weight file's LSTM or GRU, its layers spread over the tasks. Arrays are [time, batch, features]."""

import argparse
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import launcher
from launcher import recurrent, weights

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--weights", type=Path, required=True, metavar="FILE")
parser.add_argument("--prefix", metavar="NAME", help="which one, if the file has several")
parser.add_argument("--forget-bias", type=float, help="for a TF1 checkpoint with no .meta file; default: 1")
parser.add_argument("--input", type=Path, required=True, metavar="x.npy")
parser.add_argument("--output", type=Path, required=True, metavar="y.npy")
args = parser.parse_args()

try:
    stored = weights.load(args.weights, args.prefix, forget_bias=args.forget_bias)
except weights.WeightsError as error:
    sys.exit(str(error).replace("with a prefix", "with --prefix"))
try:
    with args.input.open("rb") as file:
        x = np.lib.format.read_array(file).astype(np.float32, casting="same_kind")
except (OSError, TypeError, ValueError) as error:
    sys.exit(f"{args.input}: {error}. --input needs an array of numbers, saved with numpy.save.")
if x.shape[2:] != (stored.input_size,) or not x.size:
    sys.exit(f"{args.input} is {list(x.shape)}, but these weights need [time, batch, {stored.input_size}]")
if not args.output.parent.is_dir():
    sys.exit(f"{args.output}: there is no folder {args.output.parent}; make it first")

with tf.Graph().as_default(), launcher.session() as session:
    stack = recurrent.from_weights(stored, launcher.devices())
    fed = tf.compat.v1.placeholder(tf.float32, x.shape)
    outputs, _ = stack(fed)
    session.run(tf.compat.v1.global_variables_initializer())
    y = session.run(outputs, {fed: x})
with args.output.open("wb") as output:
    np.save(output, y)
layers, tasks = len(stored.layers), min(len(stored.layers), len(launcher.devices()))
print(f"{stored.kind.upper()} layers: {layers}, tasks: {tasks}; wrote {list(y.shape)} to {args.output}")
