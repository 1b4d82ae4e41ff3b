"""A pod for each task, reached through the API server alone."""

import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping

import yaml

from launcher.backends.base import Backend, Waiter
from launcher.backends.kubernetes import manifests, waiting
from launcher.backends.kubernetes.kubectl import Kubectl
from launcher.backends.kubernetes.lease import Lease
from launcher.backends.kubernetes.pods import Pod, Pods
from launcher.backends.kubernetes.tunnel import Tunnel
from launcher.backends.lines import Line
from launcher.errors import InputError, LaunchError
from launcher.plan import Task
from launcher.records.protocol import Hello
from launcher.spec import Spec

_PODS_END_S = 10
_QUOTA_FREES_S = 15


class KubernetesBackend(Backend):
    counted_tasks_run_on = "a pod"
    has_lasting_hosts = False
    evicts = True
    needs_our_tensorflow = False  # Every task has the same image.
    answers_within_s = 10
    out_of_memory = "out of memory (OOMKilled)"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.patience_s = manifests.patience_s(spec)
        self._manifests = manifests.Manifests(spec, f"launch-{os.urandom(4).hex()}")
        self._tasks = {task.machine: task for task in manifests.tasks(spec)}
        self.hides_callers = any(job.replace for job in spec.cluster.values())  # behind a Service
        self._lease: Lease | None = None
        self._current: dict[str, Pod] = {}  # by host
        self._connections: Counter[str] = Counter()
        self._service_ips: dict[str, str] = {}
        self._cut_off_nodes: set[str] = set()

    def planned(self, with_script: bool = True) -> list[Task]:
        if not with_script:
            raise InputError(
                "pods admit only each other, so this program could not use them; run it with launch"
            )
        return list(self._tasks.values())

    def request(self) -> str:
        return yaml.safe_dump_all(
            [self._manifests.lease(), *self._manifests.owned(self.planned())],
            sort_keys=False,
            explicit_start=True,
            width=200,
        )

    def allocate(self, planned: list[Task], waiter: Waiter) -> list[Task]:
        self._waiter, name = waiter, self._manifests.name
        self._kubectl = kubectl = Kubectl(self.spec.kubernetes)
        kubectl.check_rights(with_services=any(job.replace for job in self.spec.cluster.values()))
        self._lease = Lease(kubectl, self._manifests, self.patience_s)
        self._pods = Pods(kubectl, name, waiter.warn)
        self._lease.take()
        for made in kubectl.create(self._manifests.owned(planned)):
            host = made["metadata"]["name"].removeprefix(f"{name}-")
            if made["kind"] == "Pod":
                self._current[host] = self._pods.add(made)
            elif made["kind"] == "Service":
                self._service_ips[host] = made["spec"]["clusterIP"]
        waiter.keep_waiting(f"the pods are {name}-*, in the namespace {kubectl.namespace}")
        waiting.until_running(list(self._current.values()), kubectl, self.spec, waiter.keep_waiting)
        return planned

    def release(self) -> None:
        if not self._lease:
            return
        try:
            self._kubectl.run(*self._lease.deletion, *self._remaining())
            deadline = time.monotonic() + _PODS_END_S
            while self._remaining() and time.monotonic() < deadline:
                self._pods.refresh()
                time.sleep(0.02)
            if stuck := self._remaining():  # No node confirms their end.
                self._kubectl.run(*self._lease.deletion, "--force", *stuck)
        except LaunchError as error:
            self._waiter.warn(
                f"the pods were not deleted, and will go within {2 * self.patience_s:g} s. {error}"
            )
        finally:
            self._pods.close()
            self._lease.close()

    def connect(self, machine: str) -> Line:
        obtain = functools.partial(self._obtain, machine, self._connections[machine])
        self._connections[machine] += 1
        return Tunnel(self.spec, self._kubectl, self._pods, obtain, self._discard)

    def is_preparing(self, machine: str) -> bool:
        pod = self._current[machine]
        return pod.is_being_prepared and not (pod.ip or pod.ending)

    def peer_host(self, task: Task, hosts: Mapping[str, Hello]) -> str:
        return self._service_ips.get(task.machine) or self._current[task.machine].ip

    def explain_failure(self, machine: str, code: int | None, stderr: str) -> str:
        return stderr

    def explain_end(self, machine: str, stderr: str) -> str:
        return stderr

    def explain_silence(self, machine: str, seconds: float) -> str:
        pod = self._current[machine]
        return (
            f"the node {pod.node} is cut off or frozen: its pod {pod.name} has not answered for {seconds:g} s"
        )

    def explain_eviction(self, machine: str) -> str:
        pod = self._current.get(machine)
        return f"the pod {pod.name} {pod.ending}" if pod and pod.ending else ""

    def whereabouts(self, machine: str) -> str:
        return f", in the pod {self._current[machine].name} on the node {self._current[machine].node}"

    def _remaining(self) -> list[str]:
        return [f"pod/{pod.name}" for pod in list(self._pods.by_name.values()) if not pod.is_gone]

    def _obtain(self, machine: str, earlier: int, is_wanted: Callable[[], bool]) -> Pod:
        if not earlier:
            return self._current[machine]
        pod = self._current[machine] = self._make_anew(machine, earlier, is_wanted)
        try:
            waiting.until_running(
                [pod], self._kubectl, self.spec, lambda news: self._waiter.keep_waiting(news) and is_wanted()
            )
        except LaunchError:
            self._discard(pod, False)
            raise
        return pod

    def _make_anew(self, machine: str, earlier: int, is_wanted: Callable[[], bool]) -> Pod:
        """Creates a replacement pod. It retries, since the old pod may still count against a quota."""
        deadline = time.monotonic() + _QUOTA_FREES_S
        while True:
            try:
                manifest = self._manifests.pod(self._tasks[machine], earlier, set(self._cut_off_nodes))
                return self._pods.add(self._kubectl.create([manifest])[0])
            except LaunchError:
                if time.monotonic() > deadline or not is_wanted():
                    raise
            time.sleep(1)

    def _discard(self, pod: Pod, is_cut_off: bool) -> None:
        if is_cut_off:
            self._cut_off_nodes.add(pod.node)
        with contextlib.suppress(LaunchError, OSError):  # Then it ends by itself, and goes with the lease.
            self._kubectl.run("delete", "--wait=false", f"--force={is_cut_off}", f"pod/{pod.name}")
