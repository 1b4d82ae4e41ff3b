"""A pod's status, in words: why it has not started, or how it ended. Pure."""

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

import launcher
from launcher.backends.kubernetes.manifests import CONTAINER, OTHER_VERSION, Manifest
from launcher.text import last_line, shorten

_UNUSABLE_IMAGE = ("ErrImageNeverPull", "InvalidImageName", "SignatureValidationFailed")
_FAILED_PULL = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable")
# The kubelet retries every failed pull. These answers of a registry would stay the same.
_REFUSED = re.compile(
    r"not found|(manifest|name) unknown|no match(ing manifest)? for|401 Unauthorized|403 Forbidden"
    r"|unauthorized: |denied: |access denied|authorization failed|no basic auth",
    re.IGNORECASE,
)
_TRANSIENT = re.compile(r"too ?many ?requests|rate limit|(quota|rate|QPS) exceeded", re.IGNORECASE)
# Each layer repeats the image's name, which would push the cause out of a shortened message.
_PULL_PREAMBLE = re.compile(r'[Ff]ailed to (pull|resolve)[a-z ]* "[^"]*": |rpc error: code = \w+ desc = ')
_SCALE_UPS = ("TriggeredScaleUp", "Nominated")  # the events of Cluster Autoscaler and of Karpenter
_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted",
    "DeletionByTaintManager": "was evicted from a node that is cut off or tainted",
    "DeletionByPodGC": "lost its node",
}


class Outlook(enum.Enum):
    PASSING = enum.auto()  # It is waited for until `start_timeout`.
    SCALING = enum.auto()  # An autoscaler is adding a node.
    PULLING = enum.auto()  # An image is being pulled, with no time limit.
    DOUBTFUL = enum.auto()  # It is waited for briefly.
    HOPELESS = enum.auto()


class Obstacle(NamedTuple):
    text: str
    outlook: Outlook
    cure: str = ""


def is_running(pod: Manifest) -> bool:
    return "running" in _state(pod) and bool(pod["status"].get("podIP"))


def ending(pod: Manifest) -> str | None:
    status, disruption = pod["status"], _condition(pod, "DisruptionTarget")
    has_failed, is_deleted = status.get("phase") == "Failed", "deletionTimestamp" in pod["metadata"]
    if status.get("reason") == "Evicted":
        return f"was evicted: {_line(status)}"
    if disruption.get("status") == "True" and (has_failed or is_deleted):
        return f"{_DISRUPTIONS.get(disruption.get('reason', ''), 'was evicted')}: {_line(disruption)}"
    if is_deleted:
        return "was deleted"
    if has_failed and status.get("reason"):
        return f"was ended by its node ({status['reason']}): {_line(status)}"
    if ended := _state(pod).get("terminated"):
        return _termination(ended, _image(pod))
    for helper in status.get("initContainerStatuses", ()) if has_failed else ():
        if (ended := helper["state"].get("terminated", {})).get("exitCode"):
            return f"failed in its init container {helper['name']}, with exit code {ended['exitCode']}"
    return "failed" if has_failed else None


def obstacle(pod: Manifest, events: Sequence[Manifest]) -> Obstacle:
    """Why a pod is not running yet. `events` are the pod's, the oldest first."""
    status, last = pod["status"], events[-1] if events else {}
    if (scheduling := _condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        return _lack_of_a_node(pod, _line(scheduling), events)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if found := _container_obstacle(container, events):
            return found
    if last.get("type") == "Warning" and last.get("reason") != "FailedScheduling":
        return Obstacle(f"{last.get('reason')}: {_line(last)}", Outlook.PASSING)
    if not pod["spec"].get("nodeName"):
        return Obstacle(_line(scheduling) or "waiting for the scheduler", Outlook.PASSING)
    return Obstacle("starting", Outlook.PASSING)


def time_of(event: Manifest) -> str:
    """When an event last happened, to the second, as a text that sorts by time."""
    return str(event.get("lastTimestamp") or event.get("eventTime") or "")[:19]


def _lack_of_a_node(pod: Manifest, said: str, events: Sequence[Manifest]) -> Obstacle:
    text = f"cannot be scheduled: {re.split(' preemption:| no new claims', said)[0].rstrip('.')}"
    verdicts = [each for each in events if each.get("reason") in (*_SCALE_UPS, "NotTriggerScaleUp")]
    cure = (
        "Ask for fewer `threads`, `memory` or `gpus`" if "Insufficient" in text else "Check `kubernetes.pod`"
    )
    cure += ", or raise `start_timeout` to wait for a node."
    if verdicts and verdicts[-1]["reason"] in _SCALE_UPS:
        return Obstacle(f"{text}; a node is being added", Outlook.SCALING, cure)
    if pod["status"].get("nominatedNodeName"):
        return Obstacle(f"{text}; other pods are making room", Outlook.PASSING, cure)
    if "unbound immediate PersistentVolumeClaims" in text:  # Its volume may still be in the making.
        return Obstacle(text, Outlook.PASSING, "See `kubectl describe pvc`.")
    text += f"; the autoscaler says: {_line(verdicts[-1])}" if verdicts else ""
    has_had_hope = any(each["reason"] in _SCALE_UPS for each in verdicts)
    return Obstacle(text, Outlook.PASSING if has_had_hope else Outlook.DOUBTFUL, cure)


def _container_obstacle(container: Manifest, events: Sequence[Manifest]) -> Obstacle | None:
    if (waiting := container["state"].get("waiting")) is None:
        return None
    image, reason, own = container["image"], waiting.get("reason", ""), f"{{{container['name']}}}"
    events = [each for each in events if each["involvedObject"].get("fieldPath", "").endswith(own)]
    failures = [each for each in events if each.get("message", "").startswith("Failed to pull image")]
    # While the kubelet backs off, the status may no longer say what went wrong.
    failure = failures[-1] if failures and reason == "ImagePullBackOff" else waiting
    said = _PULL_PREAMBLE.sub("", failure.get("message", ""))
    text = f"cannot pull the image {image} ({_line({'message': said})})"
    is_refused = _REFUSED.search(said) and not _TRANSIENT.search(said)
    if reason in _UNUSABLE_IMAGE or (reason in _FAILED_PULL and is_refused):
        cure = "Check `kubernetes.image`. A private one needs `imagePullSecrets` under `kubernetes.pod`."
        return Obstacle(text, Outlook.HOPELESS, cure)
    # During another try, the status still shows the last failure.
    ends = [*failures, *(each for each in events if each.get("reason") == "Pulled")]
    ended_at = max(map(time_of, ends), default="")
    if any(each.get("reason") == "Pulling" and time_of(each) > ended_at for each in events):
        return Obstacle(f"pulling the image {image}", Outlook.PULLING)
    if reason in _FAILED_PULL:
        cure = "Check `kubernetes.image` and that the nodes reach its registry, or raise `start_timeout`."
        return Obstacle(f"{text}; the node tries again", Outlook.PASSING, cure)
    if reason.endswith("Error"):
        return Obstacle(f"cannot start: {_line(waiting)}", Outlook.DOUBTFUL, "Check `kubernetes.pod`.")
    return None


def _termination(ended: Manifest, image: str) -> str:
    said = last_line(ended.get("message", ""))
    wanted = f"Install tf-launch {launcher.__version__} in it, or set `python` in the spec"
    if ended.get("reason") == "OOMKilled":
        return "was OOMKilled: it ran out of memory. Raise `memory` in the spec"
    if said.startswith(OTHER_VERSION):
        return f"cannot use the image {image}: {said}, and this machine has {launcher.__version__}. {wanted}"
    if "module named 'launcher" in said or "from 'launcher'" in said:
        return f"cannot use the image {image}: tf-launch is not installed in it. {wanted}"
    if "executable file not found" in said or ("exec" in said and "no such file" in said):
        return f"cannot use the image {image}: it has no such Python, and so no tf-launch. {wanted}"
    return f"ended with exit code {ended.get('exitCode')}{': ' * bool(said)}{shorten(said, 300)}"


def _state(pod: Manifest) -> Manifest:
    containers = pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in containers if each["name"] == CONTAINER), {})


def _image(pod: Manifest) -> str:
    return str(pod["spec"]["containers"][0]["image"])


def _condition(pod: Manifest, kind: str) -> Manifest:
    return next((each for each in pod["status"].get("conditions", ()) if each["type"] == kind), {})


def _line(holder: Manifest) -> str:
    return shorten(" ".join(holder.get("message", "").split()), 400).rstrip(".")
