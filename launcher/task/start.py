"""The first code in a task's interpreter. It becomes one task, or imports TensorFlow and forks tasks."""

import fcntl
import gc
import os
import resource
import signal
import socket
import sys
import warnings
from typing import NamedTuple

from launcher import codec
from launcher.records.events import Started
from launcher.records.pipes import write_all
from launcher.records.protocol import USER_SIGNALS, encode
from launcher.task import command, script, server
from launcher.task.channel import Channel
from launcher.task.orders import MOST_TASKS, Descriptors, Orders

_HIGHEST_FD = 1 << 16


class _Request(NamedTuple):
    orders: Orders
    descriptors: list[Descriptors]

    def announce(self, index: int, pid: int) -> None:
        started = Started(pid, self.orders.fork, task=self.orders.spawn.processes[index].task)
        write_all(self.descriptors[index].channel, encode(started))

    def close(self) -> None:
        for descriptors in self.descriptors:
            for fd in descriptors:
                os.close(fd)


def main() -> None:
    with socket.socket(fileno=int(sys.argv.pop())) as requests:
        request, index = _receive(requests), 0
        if request.orders.fork:
            request, index = _be_fork_parent(requests, request)
        else:
            request.announce(index, os.getpid())
    _become(request, index)


def _receive(requests: socket.socket) -> _Request:
    width = len(Descriptors._fields)
    if not (fds := socket.recv_fds(requests, 1, 1 + width * MOST_TASKS)[1]):
        os._exit(0)
    with open(fds[0], "rb") as file:
        orders = codec.Decoder[Orders](Orders).decode(file.read())
    return _Request(orders, [Descriptors(*fds[at : at + width]) for at in range(1, len(fds), width)])


def _be_fork_parent(requests: socket.socket, request: _Request) -> tuple[_Request, int]:
    """Imports TensorFlow, forks the tasks of each request, and returns only in those tasks.

    No op may run before this, because TensorFlow's thread pools don't survive a fork.
    """
    gc.disable()
    for number in USER_SIGNALS:  # A scheduler may send these to every process.
        signal.signal(number, signal.SIG_IGN)
    if request.orders.is_for_servers:
        server.skip_keras()
    import numpy
    import tensorflow  # noqa: F401

    # Frozen objects are never visited by the collector, so their pages stay shared between the tasks.
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    # The tasks are forked by a process that then exits, so that the agent adopts them.
    while go_between := _fork():
        request.close()
        if status := os.waitpid(go_between, 0)[1]:
            os._exit(os.waitstatus_to_exitcode(status) % 256)
        request = _receive(requests)
    index = _fork_each(request)
    for number in USER_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    numpy.random.seed()  # Python reseeds `random` itself.
    return request, index


def _fork_each(request: _Request) -> int:
    for index in range(len(request.descriptors)):
        announced, announcing = os.pipe()
        if not (pid := _fork()):
            os.close(announcing)
            os.setsid()
            os.read(announced, 1)  # The agent must learn our pid before anything else.
            os.close(announced)
            return index
        request.announce(index, pid)
        os.close(announcing)
        os.close(announced)
    os._exit(0)


def _fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # Python 3.12 objects to TensorFlow's idle thread.
        return os.fork()


def _become(request: _Request, index: int) -> None:
    orders = request.orders
    process, own = orders.spawn.processes[index], request.descriptors[index]
    os.dup2(own.stdout, 1)
    os.dup2(own.stderr, 2)
    if not process.lead:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    # Out of the reach of a script that closes every descriptor up to 1024, or up to its limit.
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    least = min(limit - 8, orders.open_files if 1024 < orders.open_files <= _HIGHEST_FD else 1024)
    channel_fd, stack_fd = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, least) for fd in (own.channel, own.stack))
    request.close()
    os.environ.update(process.own_env)
    if process.cpus and sys.platform == "linux":
        os.sched_setaffinity(0, process.cpus)  # No other thread has started yet.
    channel = Channel(channel_fd, process.task)
    if orders.spawn.trial:
        from launcher.task import isolation

        isolation.enter_or_refuse(orders.spawn, channel)
    if orders.spawn.is_checkup:
        from launcher.task import checkup

        checkup.run(orders.spawn, process, channel)
    elif process.runs_steps:
        server.run_steps(orders.spawn, process, channel)
    elif process.args is None:
        server.run(orders.spawn, process, channel)
    else:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (orders.open_files, most))
        if orders.spawn.script_kind == "command":
            command.run([orders.spawn.script, *process.args], channel)
        else:
            script.run(orders, process, channel, stack_fd)
