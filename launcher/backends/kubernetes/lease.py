"""Seeing to it that a run's objects go, however its launcher ends.

One Job owns them all. We delete it at the end; if we are killed, a janitor does; and if this whole
machine goes, Kubernetes does, because nobody puts off the Job's deadline any more.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import threading
import time

from launcher.backends.kubernetes.kubectl import Kubectl
from launcher.backends.kubernetes.manifests import Manifests
from launcher.errors import LaunchError

# Its stdin closes when we die. Its process group has every kubectl that we have started.
_JANITOR = 'read -r _; "$@"; kill -KILL 0'
_LONGEST_RENEWAL_S = 60


class Lease:
    def __init__(self, kubectl: Kubectl, manifests: Manifests, patience_s: float) -> None:
        self._kubectl, self._manifests, self._patience_s = kubectl, manifests, patience_s
        self._job = f"job.batch/{manifests.name}"
        self.deletion = ["delete", "--wait=false", "--ignore-not-found", self._job]
        self._is_over = threading.Event()
        self._janitor = subprocess.Popen(
            ["sh", "-c", _JANITOR, "janitor", *kubectl.command, *self.deletion],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        kubectl.group = self._janitor.pid

    def take(self) -> None:
        [job] = self._kubectl.create([self._manifests.lease()], "--validate=false")
        self._manifests.owner_uid = job["metadata"]["uid"]
        threading.Thread(target=self._renew, daemon=True).start()

    def close(self) -> None:
        self._is_over.set()
        with self._janitor, contextlib.suppress(ProcessLookupError):
            os.killpg(self._janitor.pid, signal.SIGKILL)

    def _renew(self) -> None:
        began = time.time()  # This clock goes on while a laptop sleeps, as the deadline's does.
        while not self._is_over.wait(min(_LONGEST_RENEWAL_S, self._patience_s / 4)):
            seconds = math.ceil(time.time() - began + 2 * self._patience_s)
            patch = json.dumps({"spec": {"activeDeadlineSeconds": seconds}})
            with contextlib.suppress(LaunchError, OSError):
                self._kubectl.run("patch", self._job, "--type=merge", "--patch", patch)
