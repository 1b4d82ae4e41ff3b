"""Every worker waits for a chief, and a cluster of ps and workers has none."""
import json
import os

import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
config = json.loads(os.environ["TF_CONFIG"])
job, index = config["task"]["type"], config["task"]["index"]
server = tf.train.Server(config["cluster"], job_name=job, task_index=index)
if job == "ps":
    server.join()
with tf.device(tf.train.replica_device_setter(cluster=config["cluster"], worker_device=f"/job:{job}/task:{index}")):
    w = tf.get_variable("w", initializer=5.0)
    train = tf.train.GradientDescentOptimizer(0.01).minimize(w * w, tf.train.get_or_create_global_step())
with tf.train.MonitoredTrainingSession(server.target, is_chief=job == "chief") as session:
    session.run(train)
