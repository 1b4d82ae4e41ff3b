"""One small step over every task. With --hold, it then waits for a line, so that memory can be measured."""

import json
import os
import sys

import tensorflow as tf

with tf.Graph().as_default():
    parts = []
    for index in range(len(json.loads(os.environ["TF_CONFIG"])["cluster"]["local"])):
        with tf.device(f"/job:local/task:{index}"):
            parts.append(tf.reduce_sum(tf.random.uniform([100])))
    with tf.compat.v1.Session(os.environ["LAUNCH_TARGET"]) as session:
        print(session.run(tf.add_n(parts)), flush=True)
        if "--hold" in sys.argv:
            sys.stdin.readline()
