"""Waiting for pods to run: saying why they don't yet, and giving up where that would not change."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from launcher.backends.kubernetes import manifests, status
from launcher.backends.kubernetes.kubectl import Kubectl
from launcher.backends.kubernetes.manifests import Manifest
from launcher.backends.kubernetes.pods import Pod
from launcher.backends.kubernetes.status import Obstacle, Outlook
from launcher.errors import LaunchError
from launcher.spec import Spec
from launcher.text import listing

_USUAL_START_S = 3
_EVENTS_EVERY_S = 3
# Cluster Autoscaler looks every 10 s. While a pod that wants a GPU is under 30 s old, it acts for no pod.
_DOUBTFUL_S, _DOUBTFUL_WITH_GPUS_S = 30, 60
_NEW_NODE_S = 15 * 60  # as long as Cluster Autoscaler waits for one


class Patience:
    """The time limits of one wait. They stand still while an image is pulled or a node is added. Pure."""

    def __init__(self, start_timeout: float, wants_gpus: bool) -> None:
        self.is_paused = False
        self._start_timeout = start_timeout
        self._doubtful_s: float = _DOUBTFUL_WITH_GPUS_S if wants_gpus else _DOUBTFUL_S
        if start_timeout > Spec({}).start_timeout:  # The user has asked for a longer wait.
            self._doubtful_s = start_timeout
        self._counted_s = self._scaling_s = 0.0
        self._doubted_since: dict[str, float] = {}

    def spend(self, seconds: float, obstacles: Mapping[str, Obstacle]) -> None:
        """Counts waiting time. `obstacles` are by pod. Raises LaunchError once one lasts too long."""
        outlooks = {each.outlook for each in obstacles.values()}
        self._scaling_s += seconds * (Outlook.SCALING in outlooks)
        is_scaling = Outlook.SCALING in outlooks and self._scaling_s < _NEW_NODE_S
        self.is_paused = is_scaling or Outlook.PULLING in outlooks
        self._counted_s += seconds * (not self.is_paused)
        self._doubted_since = {
            name: self._doubted_since.get(name, self._counted_s)
            for name, each in obstacles.items()
            if each.outlook is Outlook.DOUBTFUL
        }
        for name, obstacle in sorted(obstacles.items(), key=lambda item: not item[1].cure):
            doubted_s = self._counted_s - self._doubted_since.get(name, self._counted_s)
            if obstacle.outlook is Outlook.HOPELESS or doubted_s > self._doubtful_s:
                raise LaunchError(f"{_news(obstacle, obstacles)}. {obstacle.cure}")
            if self._counted_s > self._start_timeout:
                late = f"still after `start_timeout`, {self._start_timeout:g} s"
                raise LaunchError(f"{_news(obstacle, obstacles)}, {late}. {obstacle.cure}".rstrip())


def until_running(
    pods: Sequence[Pod], kubectl: Kubectl, spec: Spec, keep_waiting: Callable[[str], bool]
) -> None:
    """Waits until all the pods run, or until `keep_waiting` returns False."""
    began = looked = asked = time.monotonic()
    patience = Patience(spec.start_timeout, any(manifests.asks_for_gpus(pod.manifest) for pod in pods))
    events: dict[str, list[Manifest]] = {}
    said: set[str] = set()
    while keep_waiting(""):
        if ended := next((pod for pod in pods if pod.ending), None):
            raise LaunchError(f"the pod {ended.name} {ended.ending}.")
        if not (late := [pod for pod in pods if not pod.ip]):
            return
        if (now := time.monotonic()) - asked >= _EVENTS_EVERY_S:
            asked, events = now, _events(kubectl)
        obstacles = {pod.name: status.obstacle(pod.manifest, events.get(pod.name, ())) for pod in late}
        patience.spend(now - looked, obstacles)
        looked = now
        for pod in late:
            pod.is_being_prepared = patience.is_paused
        for obstacle in obstacles.values():
            if obstacle.text not in said and now - began > _USUAL_START_S:
                said.add(obstacle.text)
                keep_waiting(_news(obstacle, obstacles))
        time.sleep(0.05)


def _news(obstacle: Obstacle, obstacles: Mapping[str, Obstacle]) -> str:
    return f"{listing([name for name, each in obstacles.items() if each == obstacle], 2)}: {obstacle.text}"


def _events(kubectl: Kubectl) -> dict[str, list[Manifest]]:
    """The pods' events, by pod. They only add detail, so the right to list them is not demanded."""
    by_pod = defaultdict(list)
    with contextlib.suppress(LaunchError):
        events = kubectl.list("events", "fieldSelector=involvedObject.kind=Pod")["items"]
        for event in sorted(events, key=status.time_of):
            by_pod[event["involvedObject"].get("name", "")].append(event)
    return by_pod
