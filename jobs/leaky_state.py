"""A leaky state that lives on the last task and carries over from call to call, checked against NumPy."""

import argparse

import numpy as np
import tensorflow as tf

import launcher
from launcher import recurrent

parser = argparse.ArgumentParser(description=__doc__)
for flag, default in {"inputs": 10, "units": 20, "rows": 3, "calls": 5}.items():
    parser.add_argument(f"--{flag}", type=int, default=default, metavar="N", help=f"default: {default}")
parser.add_argument("--decay", type=float, default=0.9)
args = parser.parse_args()
if min(args.inputs, args.units, args.rows, args.calls) < 1:
    parser.error("every count must be at least 1")

with tf.Graph().as_default(), launcher.session() as session:
    leaky = recurrent.LeakyState(args.inputs, args.units, launcher.devices()[-1], decay=args.decay)
    x = tf.compat.v1.placeholder(tf.float32, [None, args.inputs])
    outputs = leaky(x)
    session.run(tf.compat.v1.global_variables_initializer())
    kernel, bias = session.run([leaky.kernel, leaky.bias])

    state = np.zeros(args.units)
    for rows in np.random.default_rng(0).standard_normal((args.calls, args.rows, args.inputs)):
        with launcher.span("call", items=args.rows):
            found = session.run(outputs, {x: rows})
        for row, output in zip(rows, found, strict=True):
            state = args.decay * state + (1 - args.decay) * (row @ kernel + bias)
            np.testing.assert_allclose(output, np.maximum(state, 0), rtol=1e-4, atol=1e-5)
print(f"{args.calls} calls of {args.rows} rows, state on {leaky.state.device}: the result matches NumPy")
