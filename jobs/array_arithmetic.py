"""Add two float64 arrays element by element across all tasks, overwriting the result in each round.

A TensorArray is the wrong tool for this: each of its elements may be written once, and a Python loop
over elements adds ops to the graph for each one. Instead, each task keeps its share in a variable,
one op adds whole shares, and a round is one more run of the same op.
"""

import argparse
import sys

import numpy as np
import tensorflow as tf

import launcher

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=101, help="elements in each array")
parser.add_argument("--rounds", type=int, default=2, help="times that the sum overwrites the first array")
args = parser.parse_args()
if args.size < 1 or args.rounds < 1:
    parser.error("--size and --rounds must be at least 1")

devices = launcher.devices()
a, b = np.random.default_rng(0).standard_normal((2, args.size))
shares = zip(devices, np.array_split(a, len(devices)), np.array_split(b, len(devices)), strict=True)

with tf.Graph().as_default() as graph:
    feeds = {}
    totals, additions = [], []
    for device, a_share, b_share in shares:
        with tf.device(device):
            # Fed once, not written into the graph as constants, so the graph stays small.
            a_in, b_in = (tf.compat.v1.placeholder(tf.float64, a_share.shape) for _ in range(2))
            feeds[a_in], feeds[b_in] = a_share, b_share
            total, addend = tf.Variable(a_in, name="a"), tf.Variable(b_in, name="b")
            totals.append(total)
            additions.append(total.assign_add(addend, read_value=False, name="add"))
    one_round = tf.group(additions, name="round")

    with launcher.session() as session:
        session.run(tf.compat.v1.global_variables_initializer(), feeds)
        for _ in range(args.rounds):
            with launcher.span("round", items=args.size):
                session.run(one_round)
        result = np.concatenate(session.run(totals))

expected = a.copy()
for _ in range(args.rounds):
    expected += b
if not np.array_equal(result, expected):
    sys.exit(f"{np.count_nonzero(result != expected):,} elements differ from NumPy's")
print(
    f"{args.size:,} elements, {args.rounds} rounds, {len(devices)} tasks, "
    f"{len(graph.get_operations())} ops in the graph: the result matches NumPy"
)
