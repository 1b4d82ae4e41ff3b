"""A cluster on one machine, seen from another: two network namespaces of our own, joined by a cable."""

import os
import shutil
import stat
import subprocess
import sys

import pytest
from harness import wait_for

INSIDE, OUTSIDE = "10.99.0.1", "10.99.0.2"
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
KNOCK = f"""
import socket, sys
print(*[port for port in sys.argv[1:] if socket.socket().connect_ex(("{INSIDE}", int(port))) == 0])
"""
OPENS_LISTENERS = """
    import json, os, socket, subprocess, sys, time
    import tensorflow as tf

    own = socket.create_server(("", 0))
    child = "import socket, time; server = socket.create_server(('', 0)); time.sleep(1000)"
    subprocess.Popen([sys.executable, "-c", child])
    config = json.loads(os.environ["TF_CONFIG"])
    if "task" in config:
        tf.distribute.MultiWorkerMirroredStrategy()
    else:
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(config["cluster"]))
        tf.ones([])
        tf.distribute.Server.create_local_server()
    time.sleep(1)
    print("running")
    time.sleep(1000)
"""


@pytest.fixture
def hosts():
    """Command prefixes for the cluster's host and for its neighbour."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2")
    holders = [subprocess.Popen(["unshare", "--net", "sleep", "1000"]) for _ in range(2)]
    try:
        wait_for(
            lambda: all(
                os.readlink(f"/proc/{h.pid}/ns/net") != os.readlink("/proc/self/ns/net") for h in holders
            )
        )
        prefixes = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
        cable = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        subprocess.run([*prefixes[0], *cable.split()], check=True)
        for prefix, address in zip(prefixes, (INSIDE, OUTSIDE), strict=True):
            setup = f"ip addr add {address}/24 dev wire; ip link set wire up; ip link set lo up"
            subprocess.run([*prefix, "sh", "-ec", setup], check=True)
        yield prefixes
    finally:
        for holder in holders:
            holder.kill()
            holder.wait()


@pytest.mark.parametrize(
    ("spec", "listeners", "is_open"),
    [
        ("cluster: {local: 2}", 6, False),
        ("cluster: {worker: 2}", 6, False),
        ("cluster: {local: 2}\nexpose: true", 6, True),
    ],
)
def test_every_listener_is_closed_to_other_hosts(work, hosts, spec, listeners, is_open):
    inside, outside = hosts
    run = work.launch(spec, OPENS_LISTENERS, prefix=[*inside, *UNPRIVILEGED])
    run.until("running", 2 if "worker" in spec else 1)
    table = subprocess.check_output([*inside, "ss", "-Hltn"], text=True)
    ports = [line.split()[3].rpartition(":")[2] for line in table.splitlines()]
    answering = subprocess.check_output([*outside, sys.executable, "-c", KNOCK, *ports], text=True).split()
    assert len(ports) >= listeners
    assert answering == (ports if is_open else [])


def test_the_run_folder_is_private_and_holds_no_secrets(work):
    spec = """
        cluster: {worker: 1}
        env: {API_KEY: hunter2, DB: 'postgres://me:hunter2@db', TOKENIZERS_MODE: plain}
    """
    job = "import os; assert os.environ['API_KEY'] == 'hunter' + '2'"
    run = work.launch(spec, job, "--token=hunter2", "--password", "hunter2", umask=0).ends()
    paths = [run.folder, *run.folder.rglob("*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    assert [path for path in paths if path.is_file() and b"hunter2" in path.read_bytes()] == []
    assert "TOKENIZERS_MODE: plain" in (run.folder / "spec.yaml").read_text()
