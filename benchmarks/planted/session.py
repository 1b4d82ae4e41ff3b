"""A Session graph with a tower on each of two tasks."""

import tensorflow as tf
from planting import CAUSE, STEPS, WIDTH, X, after_step, dataset

import launcher

v1 = tf.compat.v1
v1.disable_eager_execution()
if CAUSE == "slow_input":  # Python cannot run on a server, so these ops stay in the script's process.
    x = v1.data.make_one_shot_iterator(dataset()).get_next()[0]
elif CAUSE == "fed":
    x = v1.placeholder(tf.float32, X.shape)
else:
    x = tf.constant(X)
losses = []
for tower in range(2):
    task = "" if CAUSE == "slow_input" else f"/job:local/task:{tower * (CAUSE != 'one_task')}"
    with tf.device(task), tf.name_scope(f"tower{tower}"):
        hidden = x
        for _ in range(30 if CAUSE == "uneven" and tower else 4):
            hidden = tf.tanh(hidden @ tf.Variable(tf.random.normal([WIDTH, WIDTH], stddev=0.05)))
        losses.append(tf.reduce_mean(hidden**2))
with tf.device(losses[0].device):
    loss = tf.add_n(losses)
    train = v1.train.GradientDescentOptimizer(0.01).minimize(loss, colocate_gradients_with_ops=True)
session = v1.Session() if CAUSE == "slow_input" else launcher.session()
session.run(v1.global_variables_initializer())
for number in range(210 * (CAUSE == "one_offs")):
    session.run(tf.constant(number))
for _ in range(STEPS):
    launcher.record(loss=session.run([loss, train], {x: X} if CAUSE == "fed" else None)[0])
    if CAUSE == "growing":
        session.run(loss * 2)
    after_step()
