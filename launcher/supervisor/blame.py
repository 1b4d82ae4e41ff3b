"""Which of several failures is the cause, and which are its consequences."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass

from launcher.errors import CLUSTER_FAILED
from launcher.events import Exited
from launcher.protocol import Raised
from launcher.text import signal_name

# A dying task's sockets close before it can be reaped, so its peers may be heard from first.
_HEAD_START_S = 0.3


@dataclass(frozen=True)
class Fault:
    task: str | None
    reason: str
    time: float
    exit_code: int = CLUSTER_FAILED
    lost: bool = False  # a restart may help
    consequence: bool = False
    traceback: str = ""
    diagnosis: str | None = None
    is_scripts_own: bool = False  # it would only happen again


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
        is_scripts_own=not raised.from_peer,
    )


def of_exit(exited: Exited, is_script: bool, last_lines: str) -> Fault | None:
    if is_script and exited.code == -signal.SIGPIPE:
        return Fault(exited.task, "ended because its output was closed", exited.time, 128 + signal.SIGPIPE)
    if is_script and exited.code >= 0:
        reason = f"exited with code {exited.code}"
        return (
            Fault(exited.task, reason, exited.time, exited.code, is_scripts_own=True) if exited.code else None
        )
    how = f"killed by {signal_name(-exited.code)}" if exited.code < 0 else f"exited with code {exited.code}"
    # TensorFlow's coordination service aborts the survivors when it loses a task.
    told_to = exited.code == -signal.SIGABRT and "oordination service" in last_lines
    reason = f"{how} (peak memory {exited.peak_rss_mb:,.0f} MB)"
    return Fault(exited.task, reason, exited.time, lost=True, consequence=told_to)
