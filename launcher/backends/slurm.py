"""Agents through srun, in the allocation that we are in or in one that we ask for."""

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from launcher.backends.base import Backend
from launcher.errors import LaunchError
from launcher.spec import Spec

# salloc holds the allocation while this runs, and it runs until our end of its stdin closes.
_HOLD = 'echo "granted $SLURM_JOB_ID $SLURM_JOB_NODELIST"; exec cat >/dev/null'
# A killed launcher must not leave its request in the queue, so salloc gets SIGHUP when its parent dies.
# This is a program of its own, since code between fork and exec is unsafe while threads run.
_TIED_TO_US = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 1); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)
_LONGEST_POLL_S = 30


class SlurmBackend(Backend):
    signals_every_process = True
    counted_tasks_run_on = "a Slurm node"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._job = batch_job()
        self._salloc: subprocess.Popen[bytes] | None = None

    def allocate(self, keep_waiting: Callable[[str], bool]) -> list[str]:
        nodes = (
            _ask("squeue", "--noheader", f"--jobs={self._job}", "--format=%N")
            if self._job
            else self._queue(keep_waiting)
        )
        if nodes is None:
            return []
        if not nodes:
            raise LaunchError(
                f"Slurm job {self._job} is not running; unset SLURM_JOB_ID to ask for a new one"
            )
        keep_waiting(f"Slurm job {self._job} has {nodes}")
        return _ask("scontrol", "show", "hostnames", nodes).split()

    def release(self) -> None:
        if salloc := self._salloc:
            if self._job:
                with contextlib.suppress(LaunchError):
                    _ask("scancel", "--state=PENDING", self._job)
            else:
                salloc.terminate()
            try:
                salloc.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                salloc.send_signal(signal.SIGHUP)

    def _on_host(self, machine: str, command: list[str]) -> list[str]:
        where = [
            f"--jobid={self._job}",
            f"--nodelist={machine}",
            "--nodes=1",
            "--ntasks=1",
            "--ntasks-per-node=1",
        ]
        # One agent stands for all the tasks of its node, so it gets all that the job has there.
        how = ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--job-name=launch"]
        return ["srun", *where, *how, "--quiet", *command]

    def _queue(self, keep_waiting: Callable[[str], bool]) -> str | None:
        """The nodes, once they are granted; None if the wait is called off."""
        wanted = self.spec.slurm
        options = {
            "nodes": wanted.nodes,
            "partition": wanted.partition,
            "time": wanted.time,
            "account": wanted.account,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        if not (program := shutil.which("salloc")):
            raise _missing("salloc")
        tie = [sys.executable, "-IS", "-c", _TIED_TO_US, str(os.getpid())]
        salloc = self._salloc = subprocess.Popen(
            [*tie, program, "--job-name=launch", *flags, *wanted.flags, "sh", "-c", _HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert salloc.stdout
        said, place, pause_s, next_poll = "", "", 1.0, 0.0
        while not (granted := re.search(r"^granted (\d+) (\S+)\n", said, re.MULTILINE)):
            if select.select([salloc.stdout], [], [], 0.1)[0]:
                if not (chunk := os.read(salloc.stdout.fileno(), 4096)):
                    raise LaunchError(
                        f"Slurm gave no allocation; check `slurm:` in the spec.\n{said.strip()}"
                    )
                said += chunk.decode(errors="replace")
            news = ""
            if (
                pending := re.search(r"Pending job allocation (\d+)\n", said)
            ) and time.monotonic() >= next_poll:
                self._job, before = pending[1], place
                next_poll, pause_s = time.monotonic() + pause_s, min(_LONGEST_POLL_S, 1.5 * pause_s)
                with contextlib.suppress(LaunchError):  # A busy controller is no reason to give up our place.
                    place = self._place_in_queue()
                news = place if place != before else ""
            if not keep_waiting(news):
                return None
        self._job = granted[1]
        return granted[2]

    def _place_in_queue(self) -> str:
        listed = _ask("squeue", "--noheader", "--states=PENDING", "--sort=-p,i", "--format=%i %P %r")
        rows = [line.split(maxsplit=2) for line in listed.splitlines()]
        for job, partition, reason in rows:
            if job == self._job:
                rivals = [row[0] for row in rows if row[1] == partition]
                place = rivals.index(job) + 1
                return f"Slurm job {job} is number {place} in the queue of {partition} ({reason})"
        return ""


def batch_job() -> str:
    """The one that the launcher itself runs in, if any."""
    return os.environ.get("SLURM_JOB_ID", "")


def is_requeued() -> bool:
    return bool(batch_job()) and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _missing(program: str) -> LaunchError:
    return LaunchError(f"`backend: slurm` needs {program}; run launch on the cluster's login node")


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise _missing(command[0]) from None
    if done.returncode:
        raise LaunchError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()
