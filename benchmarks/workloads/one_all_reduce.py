"""One all-reduce. Under torchrun it makes its own TF_CONFIG from the rank."""

import json
import os

import tensorflow as tf

if "RANK" in os.environ:
    workers = [f"localhost:{port}" for port in os.environ["PORTS"].split()]
    task = {"type": "worker", "index": int(os.environ["RANK"])}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})

strategy = tf.distribute.MultiWorkerMirroredStrategy()
total = strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), axis=None)
assert total == strategy.num_replicas_in_sync == 4
