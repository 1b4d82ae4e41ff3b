"""What a run asks of Kubernetes, as data."""

import copy
import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

import launcher
from launcher import plan
from launcher.agent import keeper
from launcher.backends.base import AGENT, BOOT
from launcher.spec import Address, Spec

Manifest = dict[str, Any]
CONTAINER = "task"
RUN_LABEL, _TASK_LABEL = "tf-launch/run", "tf-launch/task"
OTHER_VERSION = "it has tf-launch "
_SERVICE_PORT = 2222
_USER = 1000  # the Dockerfile's
_GPU, _VISIBLE_GPUS = "nvidia.com/gpu", "NVIDIA_VISIBLE_DEVICES"
_GPU_RESOURCE = re.compile("gpu|nvidia", re.IGNORECASE)  # Slices and shares of one have other names.
_LEAVING_S = 5  # beyond the scripts' grace period, for the signal to reach them and their files to come back
_PATIENCE = 10  # times `freeze_timeout`
_KEEPER = (
    f"{BOOT}; from launcher import __version__ as v; "
    f"v == '{launcher.__version__}' or sys.exit('{OTHER_VERSION}' + v); "
    "from launcher.agent.keeper import main; main()"
)


class Right(NamedTuple):
    verb: str
    resource: str
    group: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}"

    def review(self, namespace: str) -> Manifest:
        resource, _, part = self.resource.partition("/")
        asked = {"namespace": namespace, "verb": self.verb, "group": self.group}
        return {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": asked | {"resource": resource, "subresource": part}},
        }


# kubectl also wants `get` on pods/exec, for WebSockets. Without it, it falls back to SPDY.
RIGHTS = [
    *(Right(verb, "pods") for verb in ("create", "get", "list", "watch", "delete")),
    Right("create", "pods/exec"),
    *(Right(verb, "jobs", "batch") for verb in ("create", "get", "patch", "delete")),
    Right("create", "networkpolicies", "networking.k8s.io"),
    Right("create", "services"),
]


def patience_s(spec: Spec) -> float:
    """How long the pods go on after the launcher's last message."""
    return _PATIENCE * spec.freeze_timeout


def python(spec: Spec) -> str:
    return spec.python or "python3"


def tasks(spec: Spec) -> list[plan.Task]:
    """The planned tasks. Each has a host of its own, whose name is valid for a pod."""
    stems: dict[str, str] = {}
    for number, job in enumerate(spec.cluster):
        stem = job.lower().replace("_", "-")[:24]
        stems[job] = f"{stem}-{number}" if stem in stems.values() else stem
    planned = []
    for task in plan.tasks(spec):
        machine = f"{stems[task.job]}-{task.index}" if task.job else task.name
        port = _SERVICE_PORT if task.job and spec.cluster[task.job].replace else None
        planned.append(replace(task, machine=machine, address=task.address and Address(machine, port)))
    return planned


def asks_for_gpus(pod: Manifest) -> bool:
    """Whether the task's container asks for GPUs. Any device claim counts, since its kind is not stated."""
    resources = _task_container(pod).get("resources") or {}
    amounts = (resources.get("requests") or {}) | (resources.get("limits") or {})
    is_counted = any(_GPU_RESOURCE.search(name) and str(amount) != "0" for name, amount in amounts.items())
    return is_counted or bool(resources.get("claims"))


class Manifests:
    def __init__(self, spec: Spec, name: str) -> None:
        self._spec, self.name = spec, name
        self._users_part = _as_manifest(spec.kubernetes.pod)
        self.owner_uid = "its-uid"

    def lease(self) -> Manifest:
        """A Job with no pods, which owns all the rest, and is deleted once its deadline is not put off.

        Admission policies judge a Job by its template, so that is a pod of the run.
        """
        pod = self.pod(tasks(self._spec)[0])
        marks = {key: value for key, value in pod["metadata"].items() if key in ("labels", "annotations")}
        marks["labels"].pop(_TASK_LABEL, None)
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.name, **marks},
            "spec": {
                "parallelism": 0,
                "activeDeadlineSeconds": math.ceil(2 * patience_s(self._spec)),
                "ttlSecondsAfterFinished": 0,
                "template": {"metadata": copy.deepcopy(marks), "spec": pod["spec"]},
            },
        }

    def owned(self, planned: Sequence[plan.Task]) -> list[Manifest]:
        services = [self._service(task) for task in planned if task.address and task.address.port]
        return [self._network_policy(), *services, *map(self.pod, planned)]

    def pod(self, task: plan.Task, earlier: int = 0, avoiding: Collection[str] = ()) -> Manifest:
        spec = self._spec
        container = {
            "name": CONTAINER,
            "image": spec.kubernetes.image,
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "command": [python(spec), "-c", _KEEPER, f"{patience_s(spec):g}", "-c", AGENT, "inf"],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "launch", "mountPath": keeper.FOLDER}],
        }
        ours = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": self._metadata(task, f"-again-{earlier}" if earlier else ""),
            "spec": {
                "hostname": task.machine,  # The job's folder is named by it, and so stays the same.
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": math.ceil(spec.grace_period) + _LEAVING_S,
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "securityContext": self._security_context(),
                "containers": [container],
                "volumes": [{"name": "launch", "emptyDir": {}}],
            },
        }
        whole = _merged(_merged(ours, self._users_part), _away_from(avoiding))
        whole = _with_task(whole, self._resources(task))
        if (job := spec.cluster.get(task.job)) and job.gpus == 0:
            whole = _without_gpus(whole)
        has_own_list = any(_name(each) == _VISIBLE_GPUS for each in _task_container(whole).get("env") or ())
        if has_own_list or asks_for_gpus(whole):
            return whole
        # CUDA images set it to `all`, and NVIDIA's runtime would then hand over every GPU of the node.
        return _with_task(whole, {"env": [{"name": _VISIBLE_GPUS, "value": "void"}]})

    def _security_context(self) -> Manifest:
        """What the "restricted" Pod Security level demands. The kubelet needs the user as a number."""
        context = {"runAsNonRoot": True, "runAsUser": _USER, "seccompProfile": {"type": "RuntimeDefault"}}
        if (self._users_part["spec"].get("securityContext") or {}).get("runAsUser", _USER) is None:
            return context  # A cluster that picks the user, as OpenShift does, picks the group too.
        # A new volume belongs to root. Without the policy, each pod would walk through all of its files.
        return context | {"fsGroup": _USER, "fsGroupChangePolicy": "OnRootMismatch"}

    def _resources(self, task: plan.Task) -> Manifest:
        if not (job := self._spec.cluster.get(task.job)):
            return {}
        asked = {"memory": job.memory and _quantity(job.memory), _GPU: job.gpus}
        limits = {name: str(amount) for name, amount in asked.items() if amount}
        requests = limits | ({"cpu": str(job.threads)} if job.threads else {})
        return (
            {"resources": {"requests": requests} | ({"limits": limits} if limits else {})} if requests else {}
        )

    def _metadata(self, task: plan.Task | None = None, suffix: str = "") -> Manifest:
        return {
            "name": f"{self.name}-{task.machine}{suffix}" if task else self.name,
            "labels": _merged(self._labels(task), self._users_part["metadata"].get("labels") or {}),
            "ownerReferences": [
                {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self.owner_uid}
            ],
        }

    def _labels(self, task: plan.Task | None) -> dict[str, str]:
        return {RUN_LABEL: self.name} | ({_TASK_LABEL: task.machine} if task else {})

    def _network_policy(self) -> Manifest:
        def own() -> Manifest:
            return {"podSelector": {"matchLabels": {RUN_LABEL: self.name}}}

        return {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": self._metadata(),
            "spec": own() | {"policyTypes": ["Ingress"], "ingress": [{"from": [own()]}]},
        }

    def _service(self, task: plan.Task) -> Manifest:
        """A Service that gives a task a fixed address, since a replacement pod gets a new one."""
        return {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": self._metadata(task),
            "spec": {"selector": self._labels(task), "ports": [{"port": _SERVICE_PORT}]},
        }


def _quantity(count: int) -> str:
    units = {"Gi": 1 << 30, "G": 10**9, "Mi": 1 << 20, "M": 10**6, "": 1}
    return next(f"{count // size}{unit}" for unit, size in units.items() if not count % size)


def _task_container(pod: Manifest) -> Manifest:
    """The task's container. Admission webhooks may put other containers before it."""
    return next((each for each in pod["spec"]["containers"] if _name(each) == CONTAINER), {})


def _with_task(pod: Manifest, container: Manifest) -> Manifest:
    return dict(_merged(pod, {"spec": {"containers": [{"name": CONTAINER, **container}]}}))


def _without_gpus(pod: Manifest) -> Manifest:
    """Removes the GPUs that `kubernetes.pod` gives to every pod."""
    resources = _task_container(pod).get("resources") or {}
    removed = {
        kind: dict.fromkeys(filter(_GPU_RESOURCE.search, resources[kind]))
        for kind in ("requests", "limits")
        if resources.get(kind)
    }
    return _with_task(pod, {"resources": removed}) if removed else pod


def _as_manifest(pod: Manifest) -> Manifest:
    """`kubernetes.pod` as a manifest. `spec` may be left out, and a container with no image is the task's."""
    pod = copy.deepcopy(pod)
    inner = {
        key: value for key, value in pod.items() if key not in ("apiVersion", "kind", "metadata", "spec")
    }
    inner |= pod.get("spec") or {}
    for container in inner.get("containers") or ():
        if "image" not in container or "name" not in container:
            container["name"] = CONTAINER
    if "serviceAccountName" in inner:
        inner.setdefault("automountServiceAccountToken", None)
    return {"metadata": pod.get("metadata") or {}, "spec": inner}


def _away_from(nodes: Collection[str]) -> Manifest:
    """An affinity that avoids these nodes, since Kubernetes takes a minute to notice that one is gone."""
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(nodes)]
    terms = [{"weight": 100, "preference": {"matchFields": fields}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    return {"spec": {"affinity": affinity}} if nodes else {}


def _merged(ours: Any, theirs: Any) -> Any:
    """Merges two manifests. A null removes a key, lists are joined, and items of one name are merged."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in both.items() if value is not None}
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    joined, places = list(ours), {_name(item): at for at, item in enumerate(ours) if _name(item)}
    for item in theirs:
        if (at := places.get(_name(item))) is None:
            joined.append(item)
        else:
            joined[at] = _merged(joined[at], item)
    return joined


def _name(item: Any) -> str:
    return str(item.get("name", "")) if isinstance(item, dict) else ""
