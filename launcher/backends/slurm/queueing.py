"""Asking for an allocation with salloc, and holding it."""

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

from launcher.backends.slurm import allocation, request
from launcher.backends.slurm.commands import SlurmJob, ask, missing
from launcher.errors import LaunchError
from launcher.spec import Spec

# salloc holds the allocation while this runs, and it runs until our end of its stdin closes.
_HOLD = 'echo "granted $SLURM_JOB_ID $SLURM_CLUSTER_NAME"; exec cat >/dev/null'
# A killed launcher must not leave its request in the queue, so salloc gets SIGHUP when its parent dies.
# This is a program of its own, since code between fork and exec is unsafe while threads run.
_TIED_TO_US = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 1); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)
_LONGEST_POLL_S = 30
_ENDS_S = 5


class Salloc:
    """The salloc process. Only it knows which cluster has the request, so only it cancels that."""

    def __init__(self, spec: Spec) -> None:
        if ":" in spec.slurm.flags:
            raise LaunchError(f"`slurm.flags` asks for {allocation.HETEROGENEOUS}")
        if not (program := shutil.which("salloc")):
            raise missing("salloc")
        self._clusters, self._is_granted = request.clusters(spec.slurm.flags, os.environ), False
        options = request.options(spec)
        # Where Slurm is not told its nodes' memory, it takes them to have 1 MB, and refuses any request.
        if options != (fewer := request.options(spec, counts_memory=False)):
            sizes = ask("sinfo", "--noheader", "--format=%m", clusters=self._clusters)
            options = fewer if set(sizes.split()) == {"1"} else options
        tie = [sys.executable, "-IS", "-c", _TIED_TO_US, str(os.getpid())]
        self._process = subprocess.Popen(
            [*tie, program, *options, "sh", "-c", _HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def wait(self, keep_waiting: Callable[[str], bool]) -> SlurmJob | None:
        """Waits until the nodes are granted. Returns None if the wait is cancelled."""
        output = self._process.stdout
        assert output
        said, place, pause_s, next_poll = "", "", 1.0, 0.0
        while not (granted := re.search(r"^granted (\d+) (\S*)\n", said, re.MULTILINE)):
            if select.select([output], [], [], 0.1)[0]:
                if not (chunk := os.read(output.fileno(), 4096)):
                    raise LaunchError(
                        f"Slurm gave no allocation; check `slurm:` in the spec.\n{said.strip()}"
                    )
                said += chunk.decode(errors="replace")
            before, pending = place, re.search(r"Pending job allocation (\d+)\n", said)
            if pending and time.monotonic() >= next_poll:
                next_poll, pause_s = time.monotonic() + pause_s, min(_LONGEST_POLL_S, 1.5 * pause_s)
                with contextlib.suppress(LaunchError):  # A busy controller is no reason to give up our place.
                    place = self._place_in_queue(pending[1])
            if not keep_waiting(place if place != before else ""):
                return None
        self._is_granted = True
        return SlurmJob.on(granted[2], granted[1])

    def release(self) -> None:
        if not self._is_granted:
            self._process.send_signal(signal.SIGHUP)
        try:
            self._process.communicate(timeout=_ENDS_S)
        except subprocess.TimeoutExpired:
            self._process.send_signal(signal.SIGHUP)

    def _place_in_queue(self, job_id: str) -> str:
        fields = "--Format=JobID: ,UserID: ,Cluster: ,Partition: ,Reason: "
        listed = ask(
            "squeue", "--noheader", "--states=PENDING", "--sort=-p,i", fields, clusters=self._clusters
        )
        rows = [line.strip().split(maxsplit=4) for line in listed.splitlines()]
        for at, row in enumerate(rows):
            if row[:2] == [job_id, str(os.getuid())]:
                _, _, cluster, partition, reason = row
                place = sum(each[2:4] == [cluster, partition] for each in rows[: at + 1])
                job = SlurmJob(job_id, cluster if self._clusters else "")
                return f"{job} is number {place} in the queue of {partition} ({reason})"
        return ""
