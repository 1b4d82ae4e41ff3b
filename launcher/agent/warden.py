"""Sees to it that no process outlives a run.

An agent is two processes. The outer one, the warden, only waits; the inner one does the work. Both
adopt orphans, so whichever of them dies, the other finds every descendant, daemons too, and kills it.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import sys
import time
from typing import NoReturn

import psutil

from launcher.protocol import USER_SIGNALS

_PR_SET_CHILD_SUBREAPER = 36
# What Ctrl-C, a lost terminal or Slurm sends. The agent passes these on; the warden outlasts them.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def split(scratch: str) -> int:
    """Returns in the inner process only, with a pipe that has the warden's signals and ends with it."""
    _adopt_orphans()
    for number in (*STOP_SIGNALS, *USER_SIGNALS):
        signal.signal(number, lambda *_: None)
    warden_alive, warden_end = os.pipe()
    agent_alive, agent_end = os.pipe()
    if os.fork():
        # With cgroups, Slurm signals only the process that it started.
        for number in (signal.SIGTERM, *USER_SIGNALS):
            signal.signal(number, lambda number, _: os.write(warden_end, bytes([number])))
        os.close(agent_end)
        _keep_watch(agent_alive, scratch)
    os.close(warden_end)
    os.close(agent_alive)
    os.setsid()
    _adopt_orphans()
    return warden_alive


def kill_descendants() -> None:
    deadline = time.monotonic() + 10  # A process stuck in the kernel dies when it comes back.
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def leave_nothing(scratch: str) -> None:
    kill_descendants()
    shutil.rmtree(scratch, ignore_errors=True)


def _keep_watch(agent_alive: int, scratch: str) -> NoReturn:
    events = select.poll()
    events.register(agent_alive, select.POLLIN)
    events.register(0, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
    events.poll()
    # If stdin closed, a healthy agent needs a moment to tidy up. A frozen one is not waited for.
    select.select([agent_alive], [], [], 2)
    leave_nothing(scratch)
    os._exit(0)


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
