"""Turning messages into faults, and picking the cause among several faults."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.errors import CLUSTER_FAILED
from launcher.records.events import Exited
from launcher.records.protocol import Lost, Raised, Refused
from launcher.supervisor.tasks import TaskRecord
from launcher.text import shorten, signal_name, without_colour

# A dying task's sockets close before it can be reaped, so its peers may be heard from first.
_HEAD_START_S = 0.3
_NATIVE_FRAME = re.compile(r"\s+@\s+0x[0-9a-f]+ |\*\*\* Check failure stack trace")


@dataclass(frozen=True, eq=False)
class Fault:
    task: str | None
    reason: str
    time: float
    exit_code: int = CLUSTER_FAILED
    lost: bool = False  # a restart may help
    consequence: bool = False
    traceback: str = ""
    diagnosis: str | None = None
    is_scripts_own: bool = False  # A restart would only repeat it.
    is_hang: bool = False
    is_eviction: bool = False  # The task is still there, for the grace period.
    stacks: str = ""
    incident: object = field(default_factory=object)  # shared by faults of one origin, such as a lost host


def cause(faults: Iterable[Fault]) -> Fault:
    return min(faults, key=lambda fault: (fault.consequence, fault.time - _HEAD_START_S * fault.lost))


def of_exception(raised: Raised) -> Fault:
    return Fault(
        raised.task,
        raised.summary,
        raised.time,
        raised.code,
        consequence=raised.from_peer,
        traceback=raised.traceback,
        diagnosis=raised.advice,
        is_scripts_own=not raised.from_peer,
    )


def of_exit(exited: Exited, task: TaskRecord, out_of_memory: str) -> Fault | None:
    if task.is_script and exited.code == -signal.SIGPIPE:
        return Fault(exited.task, "ended because its output was closed", exited.time, 128 + signal.SIGPIPE)
    if task.is_script and exited.code >= 0:
        reason = f"exited with code {exited.code}"
        return (
            Fault(exited.task, reason, exited.time, exited.code, is_scripts_own=True) if exited.code else None
        )
    how = f"killed by {signal_name(-exited.code)}" if exited.code < 0 else f"exited with code {exited.code}"
    # TensorFlow's coordination service aborts the survivors when it loses a task.
    told_to = exited.code == -signal.SIGABRT and "oordination service" in last_lines(task, 30)
    reason = f"{how} (peak memory {exited.peak_rss_mb:,.0f} MB)" + f": {out_of_memory}" * exited.out_of_memory
    return Fault(exited.task, reason, exited.time, lost=True, consequence=told_to)


def of_freeze(lost: Lost, task: TaskRecord, whereabouts: str) -> Fault:
    memory = f" (peak memory {task.peak_mb:,.0f} MB)" if task.peak_mb else ""
    return Fault(lost.task, lost.reason + whereabouts + memory, lost.time, lost=True)


def of_refusal(refused: Refused, host: str) -> Fault:
    if refused.task:
        return Fault(refused.task, f"cannot start: {refused.reason}", refused.time)
    return Fault(None, f"{host}: {refused.reason}", refused.time)


def last_lines(task: TaskRecord, count: int = 10) -> str:
    lines = without_colour(task.tail.decode(errors="replace")).splitlines()
    telling = [line for line in lines if line.strip() and not _NATIVE_FRAME.match(line)]
    return "\n".join(shorten(line, 500) for line in telling[-count:])
