"""Four pods that start, run a step and go, beside four that only import TensorFlow.

The argument is an image with tf-launch. It uses your kubeconfig's namespace.
"""

import json
import shutil
import sys

from measure import HERE, LAUNCH, Command, median_seconds, scratch, spec, verdict

image = sys.argv[1]
container = {"name": "main", "image": image, "command": ["python3", "-c", "import tensorflow"]}
pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"restartPolicy": "Never", "containers": [container]}}
pods = [pod | {"metadata": {"name": f"only-import-{index}"}} for index in range(4)]
PEER = (
    "kubectl create -f pods.json && kubectl wait -f pods.json --timeout=5m "
    "--for=jsonpath={.status.phase}=Succeeded && kubectl delete -f pods.json"
)
JOBS = {
    "four workers, one all-reduce": ("worker: 4", "one_all_reduce.py"),
    "three servers and the coordinator, one step": ("local: 3", "one_step.py"),
    "four servers and the coordinator, one step": ("local: 4", "one_step.py"),
}

with scratch() as folder:
    (folder / "pods.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}))
    commands: dict[str, Command] = {}
    for name, (cluster, job) in JOBS.items():
        shutil.copy(HERE / "workloads" / job, folder)
        text = f"cluster: {{{cluster}}}\nbackend: kubernetes\nkubernetes: {{image: '{image}'}}"
        commands[name] = [LAUNCH, spec(f"spec{len(commands)}", text), job]
    seconds = median_seconds({"four imports": ["sh", "-c", PEER], **commands}, rounds=3)
for name in commands:
    verdict(f"{name} / four imports", seconds[name] / seconds["four imports"], at_most=1.5)
