"""A task that runs no script: a TensorFlow server, or a worker that computes the lead's steps."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Any, cast

from launcher.guard import loopback
from launcher.internals import table
from launcher.records.protocol import USER_SIGNALS, Process, Serving, Spawn
from launcher.task import features, gpu_check, spinning
from launcher.task.channel import Channel
from launcher.task.tracing.profiler import Profiler
from launcher.task.workers.store import StoreClient


def skip_keras() -> None:
    """Importing TensorFlow imports Keras if it can, which takes long and is of no use to a server."""
    sys.modules.update(dict.fromkeys(("keras", "tf_keras"), cast(Any, None)))


def start(cluster: dict[str, list[str]], job: str, index: int, closed: bool, config: Any = None) -> Any:
    import tensorflow as tf

    # It listens on every interface from here on, but answers nobody before start().
    server = tf.distribute.Server(
        cluster, job_name=job, task_index=index, protocol="grpc", config=config, start=False
    )
    if closed and sys.platform == "linux":
        loopback.lock()
    server.start()
    return server


def run(order: Spawn, process: Process, channel: Channel) -> None:
    _prepare(order, process, channel)
    _server = start(order.cluster, process.job, process.index, order.closed)
    channel.send(Serving())
    channel.listen()


def run_steps(order: Spawn, process: Process, channel: Channel) -> None:
    from launcher.data_parallel import worker
    from launcher.data_parallel.devices import Devices
    from launcher.data_parallel.roles import Role

    _prepare(order, process, channel)
    features.install(channel, [(table.NO_SPINNING, spinning.install)])
    store = StoreClient.on(channel)
    channel.listen_in_background()
    channel.send(Serving())
    role = Role(order.cluster, process.job, process.index)
    devices = Devices(role, store, order.all_reduce, lambda _: None)
    if devices.enable() and order.closed and sys.platform == "linux":
        loopback.lock()
    worker.serve(role, process.incarnation, store, devices)


def _prepare(order: Spawn, process: Process, channel: Channel) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(f"{process.job}:{process.index}")  # What `top` shows.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in USER_SIGNALS:  # A scheduler may send these to every process.
        signal.signal(number, signal.SIG_IGN)
    if order.outlast_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gpu_check.require(process, channel)
    profiler = Profiler(channel, order.scratch, order.trace != "all")
    features.install(channel, [(table.PROFILING, profiler.install)])
