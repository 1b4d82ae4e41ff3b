"""Train a stacked LSTM on random data, each layer on its own task, to see what pipelining gains."""

import argparse

import tensorflow as tf

import launcher
from launcher import recurrent

parser = argparse.ArgumentParser(description=__doc__)
for flag, default in {
    "layers": 2,
    "hidden": 8,
    "input-size": 1,
    "batch": 8,
    "seq-len": 1000,
    "steps": 30,
}.items():
    parser.add_argument(f"--{flag}", type=int, default=default, metavar="N", help=f"default: {default}")
parser.add_argument("--chunks", type=int, metavar="N", help="pieces of the sequence; 1 turns pipelining off")
args = parser.parse_args()
if any(value is not None and value < 1 for value in vars(args).values()):
    parser.error("every number must be at least 1")

devices = launcher.devices()
with tf.Graph().as_default(), launcher.session() as session:
    lstm = recurrent.LSTM(args.input_size, [args.hidden] * args.layers, devices, chunks=args.chunks, seed=0)
    # The data lives where it is used: a feed would come through the first task at every step.
    with tf.device(devices[0]):
        x = tf.Variable(tf.random.normal([args.seq_len, args.batch, args.input_size]), trainable=False)
    outputs = lstm(x)[0]
    with tf.device(devices[(args.layers - 1) % len(devices)]):
        target = tf.Variable(tf.random.uniform(outputs.shape), trainable=False)
        loss = tf.reduce_mean(tf.math.squared_difference(outputs, target), name="loss")
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.5)
    updates = optimizer.minimize(loss, colocate_gradients_with_ops=True, name="train")

    session.run(tf.compat.v1.global_variables_initializer())
    losses = []
    for _ in range(args.steps):
        with launcher.span("step", items=args.batch * args.seq_len):
            losses.append(session.run([loss, updates])[0])
        launcher.record(loss=losses[-1])
tasks = min(args.layers, len(devices))
print(f"layers: {args.layers}, tasks: {tasks}, loss: {losses[0]:.6f} to {losses[-1]:.6f}")
