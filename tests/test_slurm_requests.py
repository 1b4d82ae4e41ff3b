"""What is asked of Slurm, and how its answers are read."""

import pytest

from launcher.backends.slurm import allocation, request
from launcher.errors import LaunchError
from launcher.spec import parse

ARRAY = """\
JobId=31 ArrayJobId=3 ArrayTaskId=0 JobName=wrap
   JobState=RUNNING Reason=None
     Nodes=node1 CPU_IDs=0 Mem=1 GRES=

JobId=3 ArrayJobId=3 ArrayTaskId=1 JobName=wrap
   JobState=RUNNING Reason=None
   JOB_GRES=gpu:5
     Nodes=node[2-3] CPU_IDs=6-7 Mem=1 GRES=gpu:a100:2(IDX:0,2),nic(CNT:1)
     Nodes=node4 CPU_IDs=0,6-7 Mem=1 GRES=gpu:0
"""


def test_an_arrays_last_element_has_only_its_own_nodes():
    assert allocation.node_groups("3", ARRAY) == [("node[2-3]", "gpu:a100:2,nic:1"), ("node4", "")]
    with pytest.raises(LaunchError, match="is not running"):
        allocation.node_groups("3", ARRAY.replace("RUNNING", "COMPLETED"))
    with pytest.raises(LaunchError, match="heterogeneous"):
        allocation.node_groups("3", ARRAY.replace("ArrayJobId", "HetJobId"))


@pytest.mark.parametrize(
    ("cluster", "flags", "implied"),
    [
        ("{worker: 4}", [], ""),
        (
            "{worker: {tasks: 3, threads: 4, gpus: 1, memory: 2Gi}}",
            [],
            "--cpus-per-task=8 --mem=4096M --gres=gpu:2",
        ),
        ("{worker: {tasks: 2, threads: 4, memory: 2Gi}, ps: 1}", [], "--cpus-per-task=5 --mem=3072M"),
        ("{worker: {tasks: 2, threads: 4, gpus: 1, memory: 2Gi}}", ["--exclusive", "--mem=0", "-G4"], ""),
        ("{worker: {tasks: 2, gpus: 1}}", ["--gres-flags=enforce-binding"], "--gres=gpu:1"),
    ],
)
def test_the_request_is_what_the_fullest_node_needs_unless_flags_say(cluster, flags, implied):
    spec = parse(f"{{cluster: {cluster}, backend: slurm, slurm: {{nodes: 2, flags: {flags}}}}}".encode())
    assert request.options(spec) == ["--job-name=launch", "--nodes=2", *implied.split(), *flags]
