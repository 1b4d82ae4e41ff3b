"""A task of `launch doctor`. It looks for its GPUs, starts its server, and takes part in one all-reduce."""

import functools
import os
import threading
import time
import timeit
from typing import Any

from launcher.gpus import VISIBLE
from launcher.records.protocol import AllReduce, AttachedServer, Devices, Process, Serving, Spawn
from launcher.task import gpu_check, server
from launcher.task.channel import Channel
from launcher.text import encodable, headline, shorten, task_name

_LENGTH = 1 << 18  # of the vector: one megabyte


def run(order: Spawn, process: Process, channel: Channel) -> None:
    import tensorflow as tf

    sight = gpu_check.look()
    problem = gpu_check.problem(process, sight) or ""
    why_none = "" if sight.names or problem else gpu_check.cause(process, sight.log)
    channel.send(Devices(sight.names, os.environ.get(VISIBLE), problem, why_none))
    own: Any = None
    if process.job:
        config = tf.compat.v1.ConfigProto()
        config.experimental.collective_group_leader = f"/job:{next(iter(order.cluster))}/replica:0/task:0"
        own = server.start(order.cluster, process.job, process.index, order.closed, config)
        channel.send(Serving())

    def answer(asked: AllReduce) -> None:
        try:
            with tf.Graph().as_default():
                channel.send(
                    _through_attached(asked.attached) if asked.attached else _all_reduce(order, process, own)
                )
        except Exception as error:
            channel.send(AllReduce(problem=encodable(shorten(headline(str(error)), 300))))

    channel.handlers[AllReduce] = lambda asked: threading.Thread(target=answer, args=[asked]).start()
    channel.listen()


def _all_reduce(order: Spawn, process: Process, own: Any) -> AllReduce:
    import tensorflow as tf

    names = [task_name(job, index) for job, tasks in order.cluster.items() for index in range(len(tasks))]
    with tf.device(f"{process.task}/device:CPU:0"):
        total = tf.raw_ops.CollectiveReduceV2(
            input=_share(names.index(process.task)),
            group_size=len(names),
            group_key=1,
            instance_key=1,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        )
        is_right = _is_right(total, len(names))
    with tf.compat.v1.Session(own.target, config=_config([process.task])) as session:
        return _checked(session, is_right)


def _through_attached(servers: dict[str, str]) -> AllReduce:
    """Sums along a chain of attached servers, since they have no group leader for collectives."""
    import tensorflow as tf

    total, verdicts = 0, []
    for rank, name in enumerate(servers):
        with tf.device(f"{name}/device:CPU:0"):
            total += _share(rank)
    for name in servers:
        with tf.device(f"{name}/device:CPU:0"):
            verdicts.append(_is_right(total, len(servers)))
    with tf.compat.v1.Session(
        f"grpc://{next(iter(servers.values()))}", config=_config(list(servers))
    ) as session:
        answer = _checked(session, tf.reduce_all(verdicts))
    answer.servers = {name: _visit(name, address) for name, address in servers.items()}
    return answer


def _visit(name: str, address: str) -> AttachedServer:
    import numpy as np
    import tensorflow as tf

    with (
        tf.Graph().as_default(),
        tf.compat.v1.Session(f"grpc://{address}", config=_config([name])) as session,
    ):
        fed = tf.compat.v1.placeholder(tf.float32, [None])
        size, large = tf.size(fed), np.ones(4 * _LENGTH, np.float32)
        latency_s, large_s = (
            min(timeit.repeat(functools.partial(session.run, size, {fed: each}), number=1, repeat=3))
            for each in (large[:1], large)
        )
        gpus = sum(each.device_type == "GPU" for each in session.list_devices())
    return AttachedServer(gpus, latency_s, large.nbytes / large_s)


def _share(rank: int) -> Any:
    """A rank's vector. It has whole numbers, so that the sum is exact in any order."""
    import tensorflow as tf

    return tf.cast(tf.range(_LENGTH) % 7 * (rank % 100 + 1), tf.float32)


def _is_right(total: Any, count: int) -> Any:
    import tensorflow as tf

    return tf.reduce_all(tf.equal(total, _share(0) * sum(rank % 100 + 1 for rank in range(count))))


def _config(tasks: list[str]) -> Any:
    import tensorflow as tf

    config = tf.compat.v1.ConfigProto(device_filters=tasks, isolate_session_state=True)
    # Or the sum of constants would be worked out where the graph is made.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


def _checked(session: Any, is_right: Any) -> AllReduce:
    """Runs the check twice, and times the second run, since the first includes connecting."""
    first, began = session.run(is_right), time.perf_counter()
    second, seconds = session.run(is_right), time.perf_counter() - began
    return AllReduce(seconds=seconds, problem="" if first and second else "the sum was wrong")
