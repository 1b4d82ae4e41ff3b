"""Keeps every task busy, starts a daemon, and raises in the task that the file `raise` names."""

import json
import os
import subprocess
from pathlib import Path

import tensorflow as tf

subprocess.run("setsid sleep 600 &", shell=True)
config = json.loads(os.environ["TF_CONFIG"])
if "task" in config:
    name = f"/job:worker/task:{config['task']['index']}"
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    step = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), axis=None))
else:
    name = "coordinator"
    with tf.Graph().as_default():
        parts = []
        for index in range(len(config["cluster"]["local"])):
            with tf.device(f"/job:local/task:{index}"):
                parts.append(tf.random.uniform([100]))
        step = tf.compat.v1.Session(os.environ["LAUNCH_TARGET"]).make_callable(tf.add_n(parts))
while not (Path("raise").exists() and Path("raise").read_text() == name):
    step()
raise ValueError("planted")
