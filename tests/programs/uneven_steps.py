"""Worker 1 finishes early, and worker 0 waits for its gradients for ever."""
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
    step = tf.train.get_or_create_global_step()
    w = tf.get_variable("w", initializer=5.0)
    plain = tf.train.GradientDescentOptimizer(0.01)
    optimiser = tf.train.SyncReplicasOptimizer(plain, replicas_to_aggregate=2, total_num_replicas=2)
    train = optimiser.minimize(w * w, step)
hooks = [optimiser.make_session_run_hook(index == 0, num_tokens=0)]
with tf.train.MonitoredTrainingSession(server.target, index == 0, hooks=hooks, stop_grace_period_secs=2) as session:
    for _ in range(10 if index == 0 else 5):
        session.run(train)
