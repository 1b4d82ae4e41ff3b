"""TensorFlow 1's synchronous replicas, whose chief has a queue runner that mostly waits."""

import json
import os

import tensorflow as tf
from planting import ROWS, STEPS, WIDTH

v1 = tf.compat.v1
v1.disable_eager_execution()
config = json.loads(os.environ["TF_CONFIG"])
cluster, index = tf.train.ClusterSpec(config["cluster"]), config["task"]["index"]
server = tf.distribute.Server(cluster, "worker", index)
with v1.device(v1.train.replica_device_setter(cluster=cluster, worker_device=f"/job:worker/task:{index}")):
    weights = tf.Variable(tf.zeros([WIDTH, 64]))
    loss = tf.reduce_mean((tf.random.normal([16 * ROWS, WIDTH]) @ weights - 1) ** 2)
    optimizer = v1.train.SyncReplicasOptimizer(v1.train.GradientDescentOptimizer(0.01), 2, 2)
    train = optimizer.minimize(loss, v1.train.get_or_create_global_step())
hooks = [optimizer.make_session_run_hook(index == 0, num_tokens=0)]
with v1.train.MonitoredTrainingSession(
    server.target, index == 0, hooks=hooks, stop_grace_period_secs=1
) as session:
    for _ in range(STEPS):
        session.run(train)
