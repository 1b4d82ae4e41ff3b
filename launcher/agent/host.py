"""What an agent says of its host."""

import contextlib
import os
import re
import socket
import sys
from pathlib import Path

from launcher import __version__, protocol
from launcher.agent import versions

_REPORTED_ENV = (
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def hello() -> protocol.Hello:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # A container's CPU quota, if it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    env = {name: os.environ[name] for name in _REPORTED_ENV if name in os.environ}
    caller = os.environ.get("SSH_CONNECTION", "").partition(" ")[0] or None
    return protocol.Hello(
        socket.gethostname(), cores, env, __version__, versions.tensorflow(), caller, _cpus()
    )


def _cpus() -> list[int]:
    def core(cpu: int) -> int:
        with contextlib.suppress(OSError, ValueError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
            return int(re.split("[,-]", siblings)[0])
        return cpu

    return sorted(sorted(os.sched_getaffinity(0)), key=core) if sys.platform == "linux" else []
