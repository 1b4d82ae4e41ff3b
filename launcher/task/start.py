"""The first code in a task's interpreter. It becomes one task, or imports TensorFlow and forks several."""

import fcntl
import gc
import os
import resource
import sys
import warnings

import msgspec

from launcher.events import Started
from launcher.protocol import encode, write_all
from launcher.task import script, server
from launcher.task.channel import Channel
from launcher.task.orders import Orders

_HIGHEST_FD = 1 << 16


def main() -> None:
    with open(int(sys.argv.pop()), "rb") as file:
        orders = msgspec.json.decode(file.read(), type=Orders)
    if orders.fork:
        index = _fork_all(orders)
    else:
        index = 0
        _announce(orders, index, os.getpid())
    _become(orders, index)


def _announce(orders: Orders, index: int, pid: int) -> None:
    started = Started(pid, orders.fork, task=orders.start.processes[index].task)
    write_all(orders.descriptors[index].channel, encode(started))


def _fork_all(orders: Orders) -> int:
    """Returns in each child. No op may run before this: TensorFlow's thread pools don't survive a fork."""
    gc.disable()
    if all(process.args is None for process in orders.start.processes):
        server.skip_keras()
    import numpy
    import tensorflow  # noqa: F401

    # Frozen objects are never visited by the collector, so their pages stay shared between the tasks.
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    for index in range(len(orders.descriptors)):
        announced, announcing = os.pipe()
        with warnings.catch_warnings(action="ignore"):  # Python 3.12 objects to TensorFlow's idle thread.
            pid = os.fork()
        if not pid:
            os.close(announcing)
            os.setsid()
            os.read(announced, 1)  # The agent must learn our pid before anything else.
            os.close(announced)
            numpy.random.seed()  # Python reseeds `random` itself.
            return index
        _announce(orders, index, pid)
        os.close(announcing)
        os.close(announced)
    os._exit(0)  # The agent adopts the tasks.


def _become(orders: Orders, index: int) -> None:
    process, own = orders.start.processes[index], orders.descriptors[index]
    os.dup2(own.stdout, 1)
    os.dup2(own.stderr, 2)
    if not process.lead:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    # Out of the reach of a script that closes every descriptor up to 1024, or up to its limit.
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    least = min(limit - 8, orders.open_files if 1024 < orders.open_files <= _HIGHEST_FD else 1024)
    channel_fd, stack_fd = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, least) for fd in (own.channel, own.stack))
    for descriptors in orders.descriptors:
        for fd in descriptors:
            os.close(fd)
    os.environ.update(process.own_env)
    if process.cpus and sys.platform == "linux":
        os.sched_setaffinity(0, process.cpus)  # No other thread has started yet.
    channel = Channel(channel_fd, process.task)
    if process.args is None:
        server.run(orders.start, process, channel)
    else:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (orders.open_files, most))
        script.run(orders, process, channel, stack_fd)
