"""A pod's status, in words: why it has not started, or how it ended. Pure."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import launcher
from launcher.backends.kubernetes.manifests import CONTAINER, OTHER_VERSION, Manifest
from launcher.text import last_line, shorten

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted",
    "DeletionByTaintManager": "was evicted from a node that is cut off or tainted",
    "DeletionByPodGC": "lost its node",
}


class Outlook(enum.Enum):
    PASSING = enum.auto()
    PULLING = enum.auto()  # which takes as long as it takes
    DOUBTFUL = enum.auto()  # worth a short wait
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
    """`events` are its own, the oldest first."""
    status, last = pod["status"], events[-1] if events else {}
    if (scheduling := _condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        text = f"cannot be scheduled: {_line(scheduling).partition(' preemption:')[0].rstrip('.')}"
        reasons = {event.get("reason") for event in events}
        if status.get("nominatedNodeName") or reasons & {"TriggeredScaleUp", "Nominated"}:
            return Obstacle(f"{text}; a node is being made ready", Outlook.PASSING)
        cure = "Check `kubernetes.pod`"
        cure = "Ask for fewer `threads`, `memory` or `gpus`" if "Insufficient" in text else cure
        cure += ", or raise `start_timeout` to wait for a node."
        return Obstacle(text, Outlook.DOUBTFUL, cure)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _NO_IMAGE:
            text = f"cannot pull the image {container['image']} ({waiting['reason']}: {_line(waiting)})"
            cure = "Check `kubernetes.image`. A private one needs `imagePullSecrets` under `kubernetes.pod`."
            return Obstacle(text, Outlook.HOPELESS, cure)
        if waiting.get("reason", "").endswith("Error"):
            return Obstacle(f"cannot start: {_line(waiting)}", Outlook.DOUBTFUL, "Check `kubernetes.pod`.")
    if last.get("reason") == "Pulling":
        return Obstacle(f"pulling the image {_image(pod)}", Outlook.PULLING)
    if last.get("type") == "Warning" and last.get("reason") != "FailedScheduling":
        return Obstacle(f"{last.get('reason')}: {_line(last)}", Outlook.PASSING)
    if not pod["spec"].get("nodeName"):
        return Obstacle(_line(scheduling) or "waiting for the scheduler", Outlook.PASSING)
    return Obstacle("starting", Outlook.PASSING)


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
