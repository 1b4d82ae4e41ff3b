"""Measuring each task's speed, and what it costs to send a tensor between two hosts."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from launcher.records.placement import HOME, Link, Probe
from launcher.spec.address import Address
from launcher.task.placing import connecting
from launcher.task.placing.placer import Placer
from launcher.task.placing.variables import HOME_DEVICE
from launcher.task.tracing import pace

_HOPS, _BURST = 4, 40
_SIDE, _PRODUCTS = 512, 4
_ENOUGH_S = 0.1


def measure(placer: Placer) -> Probe:
    import tensorflow as tf

    target, config = connecting.own_master(placer, None)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    hosts = [Address.parse(address).machine for tasks in placer.cluster.values() for address in tasks]
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for (first, here), (second, there) in itertools.combinations(
        zip([*placer.servers, HOME], [*hosts, HOME], strict=True), 2
    ):
        pairs.setdefault(frozenset((here, there)), (first, second))

    def micros(build: Callable[[], Any]) -> float:
        """The shortest of a few runs of the op that `build` makes in a new graph."""
        with tf.Graph().as_default(), tf.compat.v1.Session(target, config=config) as session:
            op, times = build(), list[float]()
            session.run(op)
            while len(times) < 2 or (sum(times) < _ENOUGH_S and len(times) < 8):
                began = time.perf_counter()
                session.run(op)
                times.append(time.perf_counter() - began)
        return min(times) * 1e6

    with pace.untimed():
        idle = {task: micros(lambda task=task: _products(task, 0)) for task in placer.servers}  # type: ignore[misc]
        busy = {task: micros(lambda task=task: _products(task, _PRODUCTS)) for task in placer.servers}  # type: ignore[misc]
        speeds = {task: _PRODUCTS * 1e6 / max(1, busy[task] - idle[task]) for task in placer.servers}
        together = micros(lambda: tf.group([_products(task, _PRODUCTS) for task in placer.servers]))
        links = [_link(ends, micros) for ends in pairs.values()]
        return Probe(speeds, links, idle[placer.servers[0]], together / max(busy.values()))


def _link(ends: tuple[str, str], micros: Callable[[Callable[[], Any]], float]) -> Link:
    one = micros(lambda: _relay(ends, 1, 1, 1))
    hop_us = (micros(lambda: _relay(ends, 1 + _HOPS, 1, 1)) - one) / _HOPS
    busy_us = (micros(lambda: _relay(ends, 1, 1 + _BURST, 1)) - one) / _BURST
    for floats in (1 << 16, 1 << 19):  # A slow link has been measured well enough by the first.
        if (extra_us := micros(lambda floats=floats: _relay(ends, 1, 1, floats)) - one) > _ENOUGH_S * 1e6 / 2:  # type: ignore[misc]
            break
    return Link(ends, max(0, hop_us), max(0, busy_us), max(0, extra_us) / (4 * floats / 1e6))


def _products(task: str, count: int) -> Any:
    import tensorflow as tf

    with tf.device(task):
        x = tf.fill([_SIDE, _SIDE], 1 / _SIDE)
        for _ in range(count):
            x = x @ x
        return x.op


def _relay(ends: tuple[str, str], hops: int, count: int, floats: int) -> Any:
    """An op that sends `count` tensors side by side between two tasks, `hops` times."""
    import tensorflow as tf

    devices = itertools.cycle(HOME_DEVICE if each == HOME else each for each in ends)
    with tf.device(next(devices)):
        tensors = [tf.fill([floats], float(number)) for number in range(count)]
    for device in itertools.islice(devices, hops):
        with tf.device(device):
            tensors = [tf.raw_ops.Snapshot(input=each) for each in tensors]
            last = tf.group(tensors)
    return last
