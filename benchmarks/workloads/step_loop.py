"""step_loop.py session|function: for each number on stdin, runs that many small steps and prints the ms."""

import functools
import json
import os
import sys
import time
from typing import Any

import tensorflow as tf


def step() -> Any:
    with tf.device("/job:local/task:0"):
        x = tf.random.uniform([100])
    with tf.device("/job:local/task:1"):
        return tf.reduce_sum(x)


if sys.argv[1] == "session":
    tf.compat.v1.disable_eager_execution()
    call = functools.partial(tf.compat.v1.Session(os.environ["LAUNCH_TARGET"]).run, step())
else:
    tf.config.experimental_connect_to_cluster(
        tf.train.ClusterSpec(json.loads(os.environ["TF_CONFIG"])["cluster"])
    )
    call = tf.function(step)
call()
print("ready", flush=True)
for line in sys.stdin:
    began, count = time.perf_counter(), int(line)
    for _ in range(count):
        call()
    print((time.perf_counter() - began) * 1000, flush=True)
