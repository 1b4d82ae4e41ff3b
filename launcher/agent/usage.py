"""Sampling the tasks' CPU time and memory, and noticing one that is stopped."""

import contextlib
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from launcher.agent.background import in_background
from launcher.agent.children import Child
from launcher.records.events import Message, Usage
from launcher.records.protocol import Lost

_INTERVAL_S = 0.5
_SAMPLES_PER_DOUBLING = 300  # Long runs are sampled less often, to keep the log small.
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class UsageWatch:
    def __init__(self, children: Callable[[], Sequence[Child]], send: Callable[[Message], None]) -> None:
        self._children, self._send = children, send
        self._stopped_s: weakref.WeakKeyDictionary[Child, float] = weakref.WeakKeyDictionary()
        self._oom_kills = deque([_oom_kills()], maxlen=4)  # A large process takes a while to die.
        in_background(self._watch)

    def has_kernel_just_killed(self) -> bool:
        """Whether the OOM killer has just ended a process, on this host or in one of its cgroups."""
        return _oom_kills() > self._oom_kills[0]

    def _watch(self) -> None:
        began = reported = time.monotonic()
        while True:
            time.sleep(_INTERVAL_S)
            self._oom_kills.append(_oom_kills())
            samples = {
                child.process.task: found for child in self._children() if (found := self._sample(child))
            }
            now = time.monotonic()
            if samples and now - reported >= (now - began) / _SAMPLES_PER_DOUBLING:
                reported = now
                self._send(Usage(samples))

    def _sample(self, child: Child) -> tuple[float, float] | None:
        if not child.pid or child.exited:
            return None
        try:
            process = psutil.Process(child.pid)
            family = [process, *process.children(recursive=True)] if child.is_command else [process]
            cpu_s, rss, is_stopped = 0.0, 0, False
            for each in family:
                with each.oneshot():
                    cpu_s, rss = cpu_s + sum(each.cpu_times()[:4]), rss + each.memory_info().rss
                    is_stopped |= each.status() in _STOPPED
        except psutil.Error:
            return None
        # A script is judged by its state alone: one that is busy in C cannot answer either.
        before = self._stopped_s.get(child, 0)
        self._stopped_s[child] = before + _INTERVAL_S if is_stopped else 0
        if before < child.freeze_timeout <= self._stopped_s[child]:
            reason = f"froze: stopped by SIGSTOP or a debugger for {child.freeze_timeout:g} s"
            self._send(Lost(reason, child.process.incarnation, task=child.process.task))
        return (round(cpu_s, 2), round(rss / 1e6)) if rss else None  # With none, it is exiting.


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
