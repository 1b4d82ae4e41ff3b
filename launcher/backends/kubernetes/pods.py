"""What the API server says of a run's pods, and whether it can be reached."""

import contextlib
import json
import subprocess
import threading
import time
from collections.abc import Callable

from launcher.backends.kubernetes import status
from launcher.backends.kubernetes.kubectl import Kubectl
from launcher.backends.kubernetes.manifests import RUN_LABEL, Manifest
from launcher.errors import LaunchError

_WATCH_S = 60  # A connection that has died in silence is replaced after this long.
_SLOW_S = 3


class Pod:
    """A pod's known state. Answers may arrive out of order, so it only moves forward."""

    def __init__(self, manifest: Manifest) -> None:
        self.name: str = manifest["metadata"]["name"]
        self.manifest = manifest
        self.ip = self.node = ""
        self.ending: str | None = None
        self.is_gone = False
        self.is_being_prepared = False  # It waits for its image or for a new node.

    def update(self, manifest: Manifest) -> None:
        self.manifest, self.node = manifest, manifest["spec"].get("nodeName") or self.node
        self.ending = self.ending or status.ending(manifest)
        if status.is_running(manifest):
            self.ip = manifest["status"]["podIP"]

    def vanish(self) -> None:
        self.ending, self.is_gone = self.ending or "was deleted", True


class Pods:
    def __init__(self, kubectl: Kubectl, run: str, warn: Callable[[str], None]) -> None:
        self.reached_at = self.missed_at = 0.0
        self.by_name: dict[str, Pod] = {}
        self._kubectl, self._query, self._warn = kubectl, f"labelSelector={RUN_LABEL}={run}", warn
        self._is_stale, self._is_closed = threading.Event(), threading.Event()
        self._is_away = False
        self._watch: subprocess.Popen[bytes] | None = None
        for work in (self._keep_watching, self._keep_refreshing):
            threading.Thread(target=work, daemon=True).start()

    def add(self, manifest: Manifest) -> Pod:
        return self.by_name.setdefault(manifest["metadata"]["name"], Pod(manifest))

    def refresh(self) -> None:
        """Has the pods listed again, since the watch may have died with whatever connection broke."""
        self._is_stale.set()

    def close(self) -> None:
        self._is_closed.set()
        self._is_stale.set()

    def _keep_refreshing(self) -> None:
        while self._is_stale.wait() and not self._is_closed.is_set():
            self._is_stale.clear()
            self._list()
            self._is_closed.wait(1)

    def _list(self) -> str | None:
        """Lists the pods, and returns the resource version from which to watch. None if that failed."""
        began, known = time.monotonic(), list(self.by_name.values())
        try:
            listed = self._kubectl.list("pods", self._query)
        except (LaunchError, OSError, ValueError):
            self.missed_at = time.monotonic()
            self._note_whether_away(True)
            return None
        for manifest in listed["items"]:
            self.add(manifest).update(manifest)
        names = {manifest["metadata"]["name"] for manifest in listed["items"]}
        for pod in known:
            if pod.name not in names:
                pod.vanish()
        if time.monotonic() - began > _SLOW_S:  # It may have been away for most of that time.
            self.missed_at = time.monotonic()
        self.reached_at = began
        self._note_whether_away(False)
        return str(listed["metadata"]["resourceVersion"])

    def _note_whether_away(self, is_away: bool) -> None:
        was_away, self._is_away = self._is_away, is_away
        if is_away != was_away and not self._is_closed.is_set():
            gone = "the Kubernetes API server cannot be reached. The pods go on, and we keep trying."
            self._warn(gone if is_away else "the Kubernetes API server is back")
            if self._watch:
                self._watch.kill()

    def _keep_watching(self) -> None:
        while not self._is_closed.is_set():
            if version := self._list():
                with contextlib.suppress(OSError, ValueError):
                    self._follow(f"{self._query}&watch=1&resourceVersion={version}&timeoutSeconds={_WATCH_S}")
            self._is_closed.wait(1)

    def _follow(self, query: str) -> None:
        path = self._kubectl.path("pods", query)
        with self._kubectl.open("get", "--raw", path, stderr=subprocess.DEVNULL) as watch:
            assert watch.stdout
            self._watch, alarm = watch, threading.Timer(_WATCH_S + _SLOW_S, watch.kill)
            alarm.daemon = True
            alarm.start()
            for event in map(json.loads, watch.stdout):
                if event["type"] in ("ADDED", "MODIFIED", "DELETED"):
                    (pod := self.add(event["object"])).update(event["object"])
                    if event["type"] == "DELETED":
                        pod.vanish()
            alarm.cancel()
