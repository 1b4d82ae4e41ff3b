"""The user's own kubectl, with their kubeconfig."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from launcher.backends.kubernetes.manifests import RIGHTS, Manifest
from launcher.errors import LaunchError
from launcher.spec.model import Kubernetes
from launcher.text import listing, shorten

ROLE = "cluster_specs/kubernetes/role.yaml"
_TIMEOUT_S = 15
_CURES = {
    "exceeded quota": "Ask for fewer or smaller tasks, or for a larger quota.",
    "failed quota": "Give the resources that the quota needs under `kubernetes.pod`.",
    "violates PodSecurity": "Change `kubernetes.pod`.",
    r"must be less than or equal to \S+ limit": (
        "The limit is the default of the namespace's LimitRange (`kubectl describe limitrange`), unless "
        "`kubernetes.pod` gives it. Ask for less, such as fewer `threads`, or raise the limit there: "
        "`containers: [{resources: {limits: {cpu: N}}}]`."
    ),
    "usage per (Container|Pod) is|limit to request ratio": (
        "The namespace's LimitRange forbids this (`kubectl describe limitrange`). Change `threads` or "
        "`memory`, or give `resources` under `kubernetes.pod`."
    ),
    "denied (the )?request": (
        "A policy of the cluster refuses this. Give what it demands, such as labels or limits, under "
        "`kubernetes.pod`."
    ),
    "is invalid": "Check `kubernetes` in the spec; `launch check` prints the manifests.",
    "cannot be handled|error validating data": "Check `kubernetes.pod`; `launch check` prints the manifests.",
    "context was not found": "Check `kubernetes.context`.",
    "namespaces ": "Check `kubernetes.namespace`.",
    "Forbidden": f"{ROLE} has the rights that launch needs.",
}


class Kubectl:
    def __init__(self, settings: Kubernetes) -> None:
        if not shutil.which("kubectl"):
            raise LaunchError("`backend: kubernetes` needs kubectl; install it, and put it on the PATH")
        # Never --request-timeout: with it, kubectl in a pod no longer finds its service account.
        self.command = ["kubectl", *([f"--context={settings.context}"] if settings.context else [])]
        self.group = 0  # kubectl's process group. It is not the terminal's, so Ctrl-C reaches us alone.
        self.namespace = settings.namespace or self._default_namespace()
        self.command.append(f"--namespace={self.namespace}")

    def open(self, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen([*self.command, *arguments], process_group=self.group, **streams)

    def run(self, *arguments: str, given: bytes = b"", timeout_s: float = _TIMEOUT_S) -> bytes:
        with self.open(*arguments) as process:
            try:
                output, errors = process.communicate(given, timeout_s)
            except subprocess.TimeoutExpired:
                process.kill()
                raise LaunchError(_explain(f"its API server has not answered for {timeout_s:g} s")) from None
        if process.returncode:
            raise LaunchError(_explain(os.fsdecode(errors)))
        return output

    def list(self, kind: str, query: str) -> Manifest:
        listed: Manifest = json.loads(self.run("get", "--raw", self.path(kind, query), timeout_s=10))
        return listed

    def path(self, kind: str, query: str) -> str:
        return f"/api/v1/namespaces/{self.namespace}/{kind}?{query}"

    def create(self, manifests: Sequence[Manifest], *flags: str) -> Sequence[Manifest]:
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}).encode()
        timeout_s = _TIMEOUT_S + len(manifests)
        made = self.run("create", "-f-", "-ojsonpath={@}{'\\n'}", *flags, given=given, timeout_s=timeout_s)
        return [json.loads(line) for line in made.splitlines()]

    def check_rights(self, with_services: bool) -> None:
        """Checks our RBAC rights up front, since some are not used until the run is well under way."""
        needed = [right for right in RIGHTS if with_services or right.resource != "services"]
        answers = self.create([right.review(self.namespace) for right in needed], "--validate=false")
        lacking = [
            str(right) for right, got in zip(needed, answers, strict=True) if not got["status"]["allowed"]
        ]
        if lacking:
            raise LaunchError(
                f"you lack these rights in the namespace {self.namespace}: {listing(lacking, 12)}. "
                f"Check `kubernetes.namespace`, or ask for the Role in {ROLE}."
            )

    def _default_namespace(self) -> str:
        """The namespace of the kubeconfig, or inside a pod that pod's own."""
        nothing = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "none"}}
        return str(self.create([nothing], "--dry-run=client", "--validate=false")[0]["metadata"]["namespace"])


def _explain(errors: str) -> str:
    lines = [line for line in errors.strip().splitlines() if "Unhandled Error" not in line]
    first = next((line for line in lines if not line.startswith("Warning")), "kubectl failed")
    details = [line for line in lines if line.startswith("* ")][:3]
    said = re.sub(
        r'error (when creating|validating) "STDIN": |; if you choose to .*', "", " ".join([first, *details])
    )
    cure = next(
        (cure for sign, cure in _CURES.items() if re.search(sign, said)),
        "Check that `kubectl get pods` works.",
    )
    return f"Kubernetes: {shorten(said, 600).rstrip('.')}. {cure}"
