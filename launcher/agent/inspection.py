"""Looking into tasks: whether they work, whether they read, and where their scripts stand."""

import contextlib
import queue
import re
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from launcher.agent.children import Child
from launcher.program import Home
from launcher.records.events import Message
from launcher.records.protocol import Inspect, Inspection, Stacks, Thread
from launcher.task import frames
from launcher.task.orders import STACK_SIGNAL

_ANSWER_S, _WATCH_S, _DUMP_S = 0.6, 0.3, 0.2
_LEAST_WAITS = 5  # A thread that wants the GIL asks again every 5 ms.
_LEAST_TICKS = 3  # of CPU time, each 10 ms: fewer may be rounding
# Where the kernel has a thread that waits for data. gRPC waits in epoll, and idle pools in futexes.
_READING = re.compile(
    r"pipe_read|wait_for_partner|fifo|sk_wait|wait_woken|recvmsg|stream_|(?<!ep)_poll$|select"
)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Activity(NamedTuple):
    """A thread's CPU ticks and voluntary context switches so far."""

    ticks: int
    waits: int
    is_runnable: bool


def report(children: Sequence[Child], order: Inspect, send: Callable[[Message], None]) -> None:
    """Sends an Inspection of each task. It blocks for about a second at most."""
    alive = [child for child in children if child.pid and not child.exited]
    scripts = [child for child in alive if child.is_script and not child.is_command]
    before = _cpu_seconds(alive)
    for child in scripts:
        while not child.stacks.empty():
            child.stacks.get()
        child.tell(order)
    deadline = time.monotonic() + _ANSWER_S
    answers: dict[Child, Stacks] = {}
    for child in scripts:
        with contextlib.suppress(queue.Empty):
            answers[child] = child.stacks.get(timeout=max(0, deadline - time.monotonic()))
    cpu_s = _cpu_seconds(alive)
    # A script that holds the GIL cannot answer. faulthandler can.
    silent = [
        child
        for child in scripts
        if child not in answers and (order.is_urgent or cpu_s[child] - before[child] < _ANSWER_S / 10)
    ]
    dumped = _dumps(silent)
    for child in alive:
        if child not in dumped:
            with contextlib.suppress(queue.Empty):  # It may have come late.
                answers[child] = child.stacks.get_nowait()
        answer = answers.get(child)
        threads = answer.threads if answer else _threads(dumped.get(child, b""), child.home)
        is_server = not (child.is_script or child.process.runs_steps)  # The lead reads for its workers.
        is_reading = (bool(answer) or is_server) and _is_reading(child, answer)
        send(Inspection(cpu_s[child], is_reading, threads, task=child.process.task))


def _cpu_seconds(children: Sequence[Child]) -> dict[Child, float]:
    """Each task's CPU time, with that of the processes that it started, such as data loaders."""
    owners = {child.pid: child for child in children}
    totals = dict.fromkeys(children, 0.0)
    for process in psutil.Process().children(recursive=True):  # Parents come before their children.
        with contextlib.suppress(psutil.Error):
            if owner := owners.get(process.pid) or owners.get(process.ppid()):
                owners[process.pid] = owner
                totals[owner] += sum(process.cpu_times()[:4])
    return totals


def _is_reading(child: Child, answer: Stacks | None) -> bool:
    """Whether a native thread of the task waits for I/O. A server's only Python thread is its main one."""
    python_threads = answer.native_ids if answer else [child.pid]
    waits_for_peers = answer and any(frames.is_in_group(each.frames) for each in answer.threads)
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{child.pid}/task").iterdir():
            with contextlib.suppress(OSError):
                if (thread / "stat").read_text(errors="replace").rpartition(") ")[2].startswith("D"):
                    return True
                place = (thread / "wchan").read_text().partition(".")[0]
                if waits_for_peers and place.startswith("unix_"):  # as the workers of a host do
                    continue
                if int(thread.name) not in python_threads and _READING.search(place):
                    return True
    return False


def is_gil_stuck(before: Mapping[str, Activity], after: Mapping[str, Activity]) -> bool:
    """Whether one native call has kept the GIL all the while, so that no thread's frames are changing.

    A thread that runs bytecode gives the GIL up when it is asked to, and so it both works and waits.
    """
    if before.keys() != after.keys():
        return False
    changes = [
        Activity(now.ticks - before[thread].ticks, now.waits - before[thread].waits, now.is_runnable)
        for thread, now in after.items()
    ]
    is_asked_for = any(each.waits >= _LEAST_WAITS for each in changes)
    is_passed_round = sum(each.ticks for each in changes if each.waits) >= _LEAST_TICKS
    is_starved = any(each.is_runnable and not each.waits and each.ticks < _LEAST_TICKS for each in changes)
    return is_asked_for and not is_passed_round and not is_starved


def activity(pid: int) -> dict[str, Activity]:
    """The activity of each thread of a process. Empty where the system doesn't tell."""
    found = {}
    with contextlib.suppress(OSError, IndexError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            stat = (thread / "stat").read_bytes().rpartition(b") ")[2].split()
            waits = (thread / "status").read_bytes().split(b"\nvoluntary_ctxt_switches:")[1].split()[0]
            found[thread.name] = Activity(int(stat[11]) + int(stat[12]), int(waits), stat[0] == b"R")
        return found
    return {}


def _dumps(children: Sequence[Child]) -> dict[Child, bytes]:
    """Dumps the stacks of tasks whose GIL is stuck. In any other, faulthandler could crash the process."""
    before = {child: activity(child.pid or 0) for child in children}
    time.sleep(_WATCH_S * bool(children))
    stuck = []
    for child in children:
        _read(child)
        if is_gil_stuck(before[child], activity(child.pid or 0)) and child.stacks.empty():
            child.signal(STACK_SIGNAL, alone=True)
            stuck.append(child)
    time.sleep(_DUMP_S * bool(stuck))
    return {child: _read(child) for child in stuck}


def _read(child: Child) -> bytes:
    with contextlib.suppress(OSError):
        return child.dumps.recv(1 << 20, socket.MSG_DONTWAIT)
    return b""


def _threads(dump: bytes, home: Home) -> list[Thread]:
    """Parses a dump of faulthandler, in which the main thread comes last."""
    threads: list[Thread] = []
    for text in dump.decode(errors="replace").strip().split("\n\n")[::-1]:
        found = _DUMPED_FRAME.findall(text)
        stack = [frames.frame(path, int(line), function, home) for path, line, function in found]
        if stack and not frames.is_listener(stack):
            threads.append(Thread(stack, is_main=not threads, is_still=True))
    return threads
