"""What an agent says of its host."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from launcher import __version__
from launcher.agent import cgroups, versions
from launcher.guard import support
from launcher.records import protocol

_REPORTED_ENV = (
    "CUDA_VISIBLE_DEVICES",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "OMP_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def hello() -> protocol.Hello:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(cores, max(1, int(cgroups.quota_in_cores() or cores)))
    env = {name: os.environ[name] for name in _REPORTED_ENV if name in os.environ}
    caller = os.environ.get("SSH_CONNECTION", "").partition(" ")[0] or None
    name, tensorflow, obstacle = socket.gethostname(), versions.tensorflow(), support.obstacle()
    return protocol.Hello(
        name, cores, env, __version__, tensorflow, caller, _cpus(), _gpus(), obstacle, sys.executable
    )


def _gpus() -> list[str]:
    """The host's GPUs, by nvidia-smi, since a process that has initialised CUDA cannot fork tasks."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.check_output(
                ["nvidia-smi", "-L"],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                timeout=20,
            )
            whole = range(len(re.findall(r"^GPU \d+:", listed, re.MULTILINE)))
            return re.findall(r"UUID: (MIG-[^)]+)", listed) or list(map(str, whole))
    return []


def _cpus() -> list[int]:
    def core(cpu: int) -> int:
        with contextlib.suppress(OSError, ValueError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
            return int(re.split("[,-]", siblings)[0])
        return cpu

    return sorted(sorted(os.sched_getaffinity(0)), key=core) if sys.platform == "linux" else []
