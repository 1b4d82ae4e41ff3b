"""million_steps.py COUNT: that many tiny Session steps, each in a span and with a metric."""

import sys

import tensorflow as tf

import launcher

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    step = session.make_callable(tf.random.uniform([]))
    for _ in range(int(sys.argv[1])):
        with launcher.span("step"):
            launcher.record(value=step())
