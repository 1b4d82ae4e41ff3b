"""Reading a real profile."""

import time

import pytest


@pytest.mark.releases
def test_a_profile_that_began_late_and_has_no_times_of_its_own_is_on_the_wall_clock(tmp_path):
    import tensorflow as tf

    from launcher.internals import table
    from launcher.task.tracing import profiler, xspace

    square = tf.function(lambda x: tf.matmul(x, x, name="square"))
    square(ones := tf.ones([64, 64]))
    asked_ns = time.time_ns() - 10**9
    with tf.profiler.experimental.Profile(str(tmp_path)):
        profiler.record_wall_clock()
        before_us = time.time_ns() // 1000
        time.sleep(0.1)  # More than the best reading of the clock can be off.
        square(ones)
    after_us = time.time_ns() // 1000
    space = table.XSPACE.get().FromString(next(tmp_path.rglob("*.xplane.pb")).read_bytes())
    timeless = type(space)(planes=[each for each in space.planes if each.name != "Task Environment"])
    profile = xspace.to_profile(timeless.SerializeToString(), 1, "", asked_ns, after_us * 1000)
    (op,) = (op for op in profile.ops if op.name == "square")
    assert before_us <= op.start <= op.end <= after_us
