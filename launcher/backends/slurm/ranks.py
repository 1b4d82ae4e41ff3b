"""`srun launch …` starts the command once for each task of its step. Only the first, rank 0, runs the job.

The others must outlast it: with `--wait`, srun kills a step some seconds after its first task ends. So rank 0
keeps a marker process on each node of the step, which ends with it however it ends, and they wait for that.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from launcher.backends.slurm import enclosing
from launcher.backends.slurm.commands import srun

# Slurm passes these to every task, and rank 0 may take its grace period over them.
_OUTLASTED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
# The pause lets the others see it even if rank 0 ends at once. The colon keeps the shell, which has the name.
_MARKER = f"trap '' {' '.join(_OUTLASTED)}; sleep 2; cat >/dev/null; :"
_MARKER_APPEARS_S, _MARKER_ENDS_S = 30, 10


@contextlib.contextmanager
def on_rank_zero_alone() -> Iterator[None]:
    """Any other rank waits here until rank 0 has left the block, and then exits with 0."""
    name = f"launch-{enclosing.batch_job()}.{enclosing.number('STEP_ID')}"
    has_siblings = enclosing.number("STEP_NUM_TASKS") > 1
    if has_siblings and (rank := enclosing.number("PROCID")):
        print(f"launch: srun's task {rank} only waits, since task 0 runs the whole job", file=sys.stderr)
        _wait_for_marker(name)
        sys.exit(0)
    job = enclosing.job() if has_siblings and shutil.which("srun") else None
    if not (job and (step := enclosing.step(job))):
        yield
        return
    marker = subprocess.Popen(
        srun(job, step.nodes, ["--gres=none"], ["sh", "-c", _MARKER, name]),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            marker.communicate(timeout=_MARKER_ENDS_S)


def _wait_for_marker(name: str) -> None:
    deadline = time.monotonic() + _MARKER_APPEARS_S
    while not (marker := _find(["sh", "-c", _MARKER, name])):
        if time.monotonic() > deadline:
            return
        time.sleep(0.3)
    for each in _OUTLASTED:
        signal.signal(signal.Signals[f"SIG{each}"], signal.SIG_IGN)
    marker.wait()


def _find(command: list[str]) -> psutil.Process | None:
    """The process with this command line, and not a subshell, which has it too just after a fork."""
    found = [
        each
        for each in psutil.process_iter(["cmdline", "uids", "ppid"])
        if each.info["cmdline"] == command and each.info["uids"].real == os.getuid()
    ]
    return next((each for each in found if each.info["ppid"] not in [other.pid for other in found]), None)
