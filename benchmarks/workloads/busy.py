"""Keeps every task busy until the file `stop` exists, and starts a daemon.

A file `raise` or `hang` names the task that is to do so, once.
"""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import tensorflow as tf

subprocess.run("setsid sleep 600 &", shell=True)
config = json.loads(os.environ["TF_CONFIG"])
name = "/job:{type}/task:{index}".format(**config["task"]) if "task" in config else "coordinator"


def is_told(word: str) -> bool:
    if is_so := Path(word).exists() and Path(word).read_text() == name:
        Path(word).unlink()
    return is_so


if "ps" in config["cluster"]:
    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        count = tf.Variable(0.0)
    increment = tf.function(lambda: count.assign_add(1.0))

    def step(is_last: bool) -> Any:
        for _ in range(10):
            coordinator.schedule(increment)
        coordinator.join()
        return is_last

elif "task" in config:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    total = tf.function(lambda x: strategy.reduce("SUM", strategy.run(tf.identity, [x]), axis=None))

    def step(is_last: bool) -> Any:
        return total(tf.constant(float(is_last)))

else:
    with tf.Graph().as_default():
        parts = []
        for index in range(len(config["cluster"]["local"])):
            with tf.device(f"/job:local/task:{index}"):
                parts.append(tf.random.uniform([100]))
        add = tf.compat.v1.Session(os.environ["LAUNCH_TARGET"]).make_callable(tf.add_n(parts))

    def step(is_last: bool) -> Any:
        add()
        return is_last


while not step(Path("stop").exists()):
    Path("stepping").touch()
    if is_told("raise"):
        raise ValueError("planted")
    if is_told("hang"):
        tf.raw_ops.CollectiveReduceV2(
            input=1.0,
            group_size=2,
            group_key=9,
            instance_key=1,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        )
