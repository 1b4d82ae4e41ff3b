"""Sampling the tasks' CPU time and memory, and noticing one that is stopped."""

import contextlib
import time
from collections.abc import Callable, Sequence

import psutil

from launcher.agent.children import Child
from launcher.events import Message, Usage
from launcher.protocol import Lost

_INTERVAL_S = 0.5
_SAMPLES_PER_DOUBLING = 300  # Long runs are sampled less often, to keep the log small.
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def watch(children: Sequence[Child], freeze_timeout: float, send: Callable[[Message], None]) -> None:
    began = reported = time.monotonic()
    processes: dict[int, psutil.Process] = {}
    stopped_s: dict[str, float] = {}
    while True:
        time.sleep(_INTERVAL_S)
        samples: dict[str, tuple[float, float]] = {}
        for child in children:
            if not child.pid or child.exited:
                continue
            task = child.process.task
            with contextlib.suppress(psutil.Error):
                process = processes[child.pid] = processes.get(child.pid) or psutil.Process(child.pid)
                with process.oneshot():
                    cpu_s, rss = sum(process.cpu_times()[:4]), process.memory_info().rss
                    is_stopped = process.status() in _STOPPED
                if not rss:  # It is exiting.
                    continue
                samples[task] = round(cpu_s, 2), round(rss / 1e6)
                # A script is judged by its state alone: one that is busy in C cannot answer either.
                before = stopped_s.get(task, 0)
                stopped_s[task] = before + _INTERVAL_S if is_stopped else 0
                if before < freeze_timeout <= stopped_s[task]:
                    reason = f"froze: stopped by SIGSTOP or a debugger for {freeze_timeout:g} s"
                    send(Lost(reason, task=task))
        now = time.monotonic()
        if samples and now - reported >= (now - began) / _SAMPLES_PER_DOUBLING:
            reported = now
            send(Usage(samples))
