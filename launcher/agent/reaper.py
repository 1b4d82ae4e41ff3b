"""Sees to it that no process outlives a run.

An agent is two processes. The outer one, the reaper, only waits; the inner one does the work. Both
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
from collections.abc import Callable, Collection
from typing import NoReturn

import psutil

from launcher.records.protocol import USER_SIGNALS

_PR_SET_CHILD_SUBREAPER = 36
# What Ctrl-C, a lost terminal or Slurm sends. The agent passes these on; the reaper outlasts them.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def split(scratch: str) -> int:
    """Forks, and returns only in the agent, with a pipe that brings the reaper's signals and its exit."""
    _adopt_orphans()
    for number in (*STOP_SIGNALS, *USER_SIGNALS):
        signal.signal(number, lambda *_: None)
    reaper_alive, reaper_end = os.pipe()
    agent_alive, agent_end = os.pipe()
    if os.fork():
        # With cgroups, Slurm signals only the process that it started.
        for number in (signal.SIGTERM, *USER_SIGNALS):
            signal.signal(number, lambda number, _: os.write(reaper_end, bytes([number])))
        os.close(agent_end)
        _keep_watch(agent_alive, scratch)
    os.close(reaper_end)
    os.close(agent_alive)
    os.setsid()
    _adopt_orphans()
    return reaper_alive


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def kill_descendants(spare: Collection[int] = (), reap: Callable[[], None] = _reap) -> None:
    deadline = time.monotonic() + 10  # A process stuck in the kernel dies when it comes back.
    while time.monotonic() < deadline:
        if not (
            doomed := [each for each in psutil.Process().children(recursive=True) if each.pid not in spare]
        ):
            return
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
        reap()


def kill_session(leader: int | None) -> None:
    """Kills what one task left behind. Daemons have their own sessions, and live until the attempt ends."""
    killed = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader != process.pid:
                process.kill()
                killed.append(process)
    deadline = time.monotonic() + 1
    for process in killed:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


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
