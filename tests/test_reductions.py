"""The sums that are read from a loss's graph make the workers' parts add up to the whole batch's loss."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.task.keras.step.dependence import Dependence
from launcher.task.keras.step.reductions import NotLinearError, Reductions

ROWS = np.random.default_rng(0).uniform(0.5, 2, (7, 3)).astype("float32")


def count(x):
    return tf.cast(tf.shape(x)[0], tf.float32)


LEAVES = [
    lambda x: tf.reduce_sum(x**2),
    lambda x: tf.reduce_mean(tf.sin(x)),
    lambda x: tf.reduce_mean(tf.reduce_sum(x, 1)),
    lambda x: tf.reduce_sum(tf.reduce_mean(x, 0)),
    lambda x: tf.reduce_sum(x) / count(x),
    lambda x: tf.reduce_sum(x) / tf.cast(tf.size(x), tf.float32),
    lambda x: tf.reduce_mean(x) * count(x),
    tf.nn.l2_loss,
    lambda x: tf.constant(3.0),
]


def combinations(losses):
    return st.one_of(
        st.builds(lambda a, b: lambda x: a(x) + b(x), losses, losses),
        st.builds(lambda a, b: lambda x: a(x) - b(x), losses, losses),
        st.builds(lambda a, b: lambda x: tf.add_n([a(x), b(x)]), losses, losses),
        st.builds(lambda a, k: lambda x: k * a(x), losses, st.sampled_from([0.1, 2.0])),
        st.builds(lambda a: lambda x: tf.identity(a(x)) / 16, losses),
    )


def part(loss, rows, share):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 3])
        total = loss(x)
        sums = Reductions(Dependence(graph, [x]).is_local, set()).sums(total)
        beyond = sum(each * tf.gradients(total, each)[0] for each in sums)
        with tf.compat.v1.Session() as session:
            return session.run(share * total + (1 - share) * beyond, {x: rows})


@settings(max_examples=40)
@given(st.recursive(st.sampled_from(LEAVES), combinations, max_leaves=5), st.integers(1, 6))
def test_parts_add_up_to_the_whole(loss, cut):
    parts = [part(loss, rows, len(rows) / len(ROWS)) for rows in (ROWS[:cut], ROWS[cut:])]
    assert sum(parts) == pytest.approx(float(loss(tf.constant(ROWS))), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(
    "loss",
    [tf.reduce_max, lambda x: tf.sqrt(tf.reduce_mean(x)), lambda x: tf.reduce_sum(x) / tf.reduce_sum(x**2)],
)
def test_a_loss_that_no_weighting_gives_is_recognised(loss):
    with pytest.raises(NotLinearError):
        part(loss, ROWS, 0.5)
