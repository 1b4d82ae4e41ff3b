"""Waiting for pods to run: saying why they don't yet, and giving up where that would not change."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from launcher.backends.kubernetes import status
from launcher.backends.kubernetes.kubectl import Kubectl
from launcher.backends.kubernetes.manifests import Manifest
from launcher.backends.kubernetes.pods import Pod
from launcher.backends.kubernetes.status import Obstacle, Outlook
from launcher.errors import LaunchError
from launcher.spec import Spec
from launcher.text import listing

_USUAL_START_S = 3
_EVENTS_EVERY_S = 3
_DOUBTFUL_S = 15  # An autoscaler looks every 10 s.


def until_running(
    pods: Sequence[Pod], kubectl: Kubectl, spec: Spec, keep_waiting: Callable[[str], bool]
) -> None:
    """Or until the wait is called off."""
    began = pulled = asked = time.monotonic()
    has_time = spec.start_timeout > Spec({}).start_timeout
    events: dict[str, list[Manifest]] = {}
    said: set[str] = set()
    while keep_waiting(""):
        if ended := next((pod for pod in pods if pod.ending), None):
            raise LaunchError(f"the pod {ended.name} {ended.ending}.")
        if not (late := [pod for pod in pods if not pod.ip]):
            return
        if (now := time.monotonic()) - asked >= _EVENTS_EVERY_S:
            asked, events = now, _events(kubectl)
        obstacles: dict[Obstacle, list[str]] = defaultdict(list)
        for pod in late:
            obstacles[status.obstacle(pod.manifest, events.get(pod.name, ()))].append(pod.name)
        for (text, outlook, cure), names in obstacles.items():
            pulled = now if outlook is Outlook.PULLING else pulled
            news = f"{listing(names, 2)}: {text}"
            is_doubted = outlook is Outlook.DOUBTFUL and now - pulled > _DOUBTFUL_S and not has_time
            if outlook is Outlook.HOPELESS or is_doubted:
                raise LaunchError(f"{news}. {cure}")
            if now - pulled > spec.start_timeout:
                raise LaunchError(f"{news}, still after `start_timeout`, {spec.start_timeout:g} s. {cure}")
            if text not in said and now - began > _USUAL_START_S:
                said.add(text)
                keep_waiting(news)
        time.sleep(0.05)


def _events(kubectl: Kubectl) -> dict[str, list[Manifest]]:
    """They only add detail, so the right to list them is not demanded."""
    by_pod = defaultdict(list)
    with contextlib.suppress(LaunchError):
        events = kubectl.list("events", "fieldSelector=involvedObject.kind=Pod")["items"]
        for event in sorted(events, key=lambda event: event.get("lastTimestamp") or ""):
            by_pod[event["involvedObject"].get("name", "")].append(event)
    return by_pod
