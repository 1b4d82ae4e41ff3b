"""A line to the keeper in a pod, over one `kubectl exec` after another.

Its exit code says nothing: it exits 0 when its stream breaks, and hangs when a node is cut off.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

from launcher.agent import keeper
from launcher.agent.stream import Pump
from launcher.backends.kubernetes import manifests
from launcher.backends.kubernetes.kubectl import ROLE, Kubectl
from launcher.backends.kubernetes.pods import Pod, Pods
from launcher.errors import LaunchError
from launcher.spec import Spec
from launcher.text import last_line, shorten

_SILENT_S = 3  # The keeper speaks twice a second.
_CONNECT_S = 10
_LONGEST_PAUSE_S = 1.5
Obtain = Callable[[Callable[[], bool]], Pod]  # It waits while its argument says so.


class Tunnel:
    def __init__(
        self, spec: Spec, kubectl: Kubectl, pods: Pods, obtain: Obtain, discard: Callable[[Pod, bool], None]
    ) -> None:
        self._spec, self._kubectl, self._pods, self._discard = spec, kubectl, pods, discard
        source, self.orders = os.pipe()
        self._reports, sink = os.pipe()
        self._pump = Pump(source, sink)
        self._pod: Pod | None = None
        self._why = ""
        self._broken_at: float | None = None
        self._is_ended = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=[obtain, source, sink], daemon=True)
        self._thread.start()

    def chunks(self) -> Iterator[bytes]:
        with open(self._reports, "rb", buffering=0) as reports:
            while chunk := reports.read(1 << 18):
                yield chunk

    def ending(self) -> tuple[None, str]:
        return None, self._why

    def end(self, is_healthy: bool) -> None:
        is_cut_off = bool(self.broken_s())
        self._is_ended.set()
        self._thread.join()
        if self._pod and not is_healthy:
            self._discard(self._pod, is_cut_off and not self._pod.ending)

    def broken_s(self) -> float | None:
        """How long the line has been broken while the API server was reachable. None if it works."""
        if (since := self._broken_at) is None:
            return None
        return max(0, self._pods.reached_at - max(since, self._pods.missed_at))

    def _serve(self, obtain: Obtain, *ends: int) -> None:
        try:
            self._pod = obtain(lambda: not self._is_ended.is_set())
            self._stay_connected(self._pod)
        except (LaunchError, OSError) as error:
            self._why = str(error)
        finally:
            for fd in ends:
                os.close(fd)

    def _stay_connected(self, pod: Pod) -> None:
        pause_s, patience_s, first = 0.0, manifests.patience_s(self._spec), time.monotonic()
        while not (self._is_ended.wait(pause_s) or pod.ending):
            began = time.monotonic()
            said = self._connect(pod, began)
            pause_s = 0.1 if self._pump.heard > began else min(_LONGEST_PAUSE_S, 2 * pause_s + 0.1)
            self._broken_at = self._broken_at or time.monotonic()
            self._pods.refresh()
            if "orbidden" in said and self._pump.heard < first:
                raise LaunchError(f"cannot enter the pod {pod.name}: {said}. See {ROLE}")
            if time.monotonic() - max(first, self._pump.heard) > patience_s and not pod.ending:
                raise LaunchError(
                    f"the pod {pod.name} could not be reached for {patience_s:g} s, and has ended by itself"
                    f"{f' ({said})' if said else ''}"
                )
        if pod.ending:
            raise LaunchError(f"the pod {pod.name} {pod.ending}")

    def _connect(self, pod: Pod, began: float) -> str:
        """Runs one `kubectl exec` until its connection ends, and returns its last line of stderr."""
        command = [manifests.python(self._spec), "-IS", "-c", keeper.HAND_OVER]
        arguments = ["exec", "--stdin", pod.name, f"--container={manifests.CONTAINER}", "--", *command]
        with tempfile.TemporaryFile() as errors:
            with self._kubectl.open(*arguments, stderr=errors) as process:
                assert process.stdout and process.stdin
                try:
                    self._pump.run(
                        process.stdout.fileno(), process.stdin.fileno(), lambda: self._is_of_use(pod, began)
                    )
                finally:
                    process.kill()
            errors.seek(0)
            return shorten(last_line(os.fsdecode(errors.read())), 300)

    def _is_of_use(self, pod: Pod, began: float) -> bool:
        if self._is_ended.is_set():
            return False
        if self._pump.is_connected:  # An evicted pod has its grace period left.
            self._broken_at = None
            return time.monotonic() - self._pump.heard < _SILENT_S and not pod.is_gone
        if pod.ending:
            return False
        if self._broken_at:
            self._pods.refresh()
        is_from_an_outage = began < self._pods.missed_at < self._pods.reached_at
        return time.monotonic() - began < _CONNECT_S and not is_from_an_outage
