"""hard_to_trace.py KIND SECONDS: a loop that records many ops.

It prints its peak MB, and the seconds of its first call and of a later one.
"""

import functools
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import launcher


def long_loop(turns: Any) -> Any:
    return tf.while_loop(lambda i, x: i < turns, lambda i, x: (i + 1, tf.sin(x)), (0, 1.0))[1]


def chain(length: int) -> Any:
    x = tf.random.uniform([])
    for _ in range(length // 2):
        x = x * x + x
    return x


def in_session(build: Callable[[], Any]) -> Callable[[], Any]:
    tf.compat.v1.disable_eager_execution()
    return functools.partial(tf.compat.v1.Session().run, build())


def keras_lstm() -> Callable[[], Any]:
    model = tf.keras.Sequential(
        [tf.keras.Input((None, 8)), tf.keras.layers.LSTM(16), tf.keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return functools.partial(model.train_on_batch, tf.ones([4, 3000, 8]), tf.ones([4, 1]))


def many_elements() -> Callable[[], Any]:
    data = tf.data.Dataset.range(10**12).map(lambda x: x + 1).shuffle(100_000).batch(5000)
    return functools.partial(tf.function(lambda batches: tf.reduce_sum(next(batches))), iter(data))


KINDS: dict[str, Callable[[], Callable[[], Any]]] = {
    "keras_lstm": keras_lstm,
    "function_loop": lambda: functools.partial(tf.function(long_loop), tf.constant(100_000)),
    "session_loop": lambda: in_session(lambda: long_loop(50_000)),
    "function_15000_ops": lambda: tf.function(lambda: chain(15_000)),
    "session_15000_ops": lambda: in_session(lambda: chain(15_000)),
    "eager": lambda: launcher.span("step")(lambda: chain(20_000)),
    "tf_data": many_elements,
}
call = KINDS[sys.argv[1]]()
print(flush=True)
sys.stdin.readline()
began = time.perf_counter()
call()
warmed, calls = time.perf_counter(), 0
while not calls or time.perf_counter() - began < float(sys.argv[2]):
    call()
    calls += 1
peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
print(peak_mb, warmed - began, (time.perf_counter() - warmed) / calls)
