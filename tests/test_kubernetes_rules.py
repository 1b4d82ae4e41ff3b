"""Manifests, statuses and the stream, with no cluster."""

import random

import pytest
import yaml
from harness import SPECS

from launcher import backends
from launcher.agent.stream import Stream
from launcher.backends.kubernetes import manifests, status
from launcher.backends.kubernetes.status import Outlook
from launcher.errors import InputError
from launcher.spec import parse, resolved
from launcher.spec.secrets import Redactor

POD = """
    metadata: {labels: {team: 7}}
    tolerations: [{key: gpu, operator: Exists}]
    securityContext: {runAsUser: null}
    affinity: {podAffinity: {}}
    volumes: [{name: keys, secret: {secretName: keys, defaultMode: 0440}}]
    containers:
      - name: main
        env: [{name: API_KEY, value: 12345678}]
        resources: {requests: {cpu: 8, ephemeral-storage: 1Gi}}
      - {name: proxy, image: proxy, command: [proxy]}
"""


def spec(cluster="{worker: 1}", more="", pod=" {}"):
    return parse(
        f"cluster: {cluster}\nbackend: kubernetes\n{more}\nkubernetes:\n  image: a:1\n  pod:{pod}".encode()
    )


def test_the_users_part_is_merged_and_a_jobs_resources_win():
    wanted = spec("{Big_One: {tasks: 1, threads: 2, gpus: 1, memory: 4GB}}", "env: {A: hunter2}", POD)
    text = backends.for_spec(wanted).request()
    job, _, server, coordinator = yaml.safe_load_all(text)
    assert "hunter2" not in text
    assert server["metadata"]["name"] == f"{job['metadata']['name']}-big-one-0"
    assert server["metadata"]["labels"]["team"] == "7"
    assert server["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
    assert server["spec"]["volumes"][1]["secret"]["defaultMode"] == 0o440
    task, proxy = server["spec"]["containers"]
    assert (task["name"], task["env"][0]["value"], proxy["command"]) == ("task", "12345678", ["proxy"])
    limits = {"memory": "4G", "nvidia.com/gpu": "1"}
    assert task["resources"] == {
        "limits": limits,
        "requests": limits | {"cpu": "2", "ephemeral-storage": "1Gi"},
    }
    assert coordinator["spec"]["containers"][0]["resources"]["requests"]["cpu"] == 8


def test_a_stored_spec_keeps_its_manifest_without_secrets():
    wanted = spec(pod=POD)
    stored = resolved.to_yaml(wanted, {"worker": ["10.0.0.1:1"]}, Redactor())
    wanted.kubernetes.pod["containers"][0]["env"][0]["value"] = "<redacted>"
    assert parse(stored).kubernetes == wanted.kubernetes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["{worker: [a, b]}"], ":1: cluster.worker: Kubernetes gives pods their addresses; write a count: 2"),
        (["{worker: 1}", "pin: true"], ":3: pin: a pod cannot know"),
        (["{worker: 1}", "", " {containers: [{command: [x]}]}"], "launch starts the task"),
        (["{worker: 1}", "", " {spec: {restartPolicy: Always}}"], "use `restarts`"),
        (["{worker: 1}", "", " {containers: {a: b}}"], "expected a list"),
        (["{worker: 1}", "", " [a]"], "expected keys and values"),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(InputError) as error:
        spec(*arguments)
    assert words in str(error.value)


def test_the_shipped_role_has_what_is_checked_and_only_events_more():
    rules = yaml.safe_load((SPECS / "kubernetes" / "role.yaml").read_text())["rules"]
    granted = {(verb, *rule["resources"], *rule["apiGroups"]) for rule in rules for verb in rule["verbs"]}
    assert granted == {*manifests.RIGHTS, ("list", "events", "")}


def pod(**fields):
    return {"metadata": {}, "spec": {"containers": [{"image": "a:1"}]}, "status": fields}


def ended(**fields):
    return {"containerStatuses": [{"name": "task", "state": {"terminated": fields}}], "phase": "Failed"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (ended(reason="OOMKilled", exitCode=137), "was OOMKilled"),
        (
            ended(exitCode=137) | {"reason": "Evicted", "message": "low on memory."},
            "was evicted: low on memory",
        ),
        (
            ended(exitCode=0)
            | {
                "conditions": [
                    {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
                ]
            },
            "was preempted",
        ),
        ({"phase": "Failed", "reason": "OutOfcpu"}, "ended by its node (OutOfcpu)"),
        (ended(exitCode=1, message="Traceback\nOSError: full\n"), "exit code 1: OSError: full"),
    ],
)
def test_endings_that_the_test_cluster_cannot_make(fields, words):
    assert words in status.ending(pod(**fields))


def test_an_autoscaler_and_a_pull_are_worth_the_wait():
    full = pod(
        conditions=[{"type": "PodScheduled", "reason": "Unschedulable", "message": "Insufficient cpu"}]
    )
    assert status.obstacle(full, []).outlook is Outlook.DOUBTFUL
    assert status.obstacle(full, [{"reason": "TriggeredScaleUp"}]).outlook is Outlook.PASSING
    assert status.obstacle(pod(), [{"reason": "Pulling"}]) == ("pulling the image a:1", Outlook.PULLING, "")


@pytest.mark.parametrize("seed", range(30))
def test_every_byte_arrives_once_wherever_connections_break(seed):
    dice = random.Random(seed)
    ends, wires = [Stream(), Stream()], [bytearray(b"a wrapper's greeting"), bytearray()]
    sent, passed_on = [b"", b""], [b"", b""]
    for turn in range(3000):
        side, is_calm = dice.randrange(2), turn > 600
        match dice.choice(
            ["frame", "feed", "take"] if is_calm else ["frame", "feed", "take", "write"] * 8 + ["break"]
        ):
            case "write":
                ends[side].unconfirmed += (data := dice.randbytes(dice.choice([1, 100, 20_000])))
                sent[side] += data
            case "frame":
                wires[side] += ends[side].frame()
            case "feed":
                count = len(wires[side]) if is_calm else dice.choice([1, 7, 25, 30_000])
                ends[1 - side].feed(bytes(wires[side][:count]))
                del wires[side][:count]
            case "take":
                passed_on[side] += ends[1 - side].arrived[: (count := dice.choice([3, 90_000]))]
                del ends[1 - side].arrived[:count]
            case "break":
                wires = [bytearray(), bytearray()]
                for end in ends:
                    end.reconnect()
    assert passed_on == sent
    assert not any(end.unconfirmed for end in ends)
