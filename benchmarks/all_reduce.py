"""Four workers do one all-reduce: whole commands, beside torchrun and an interpreter per worker."""

import os
import socket
import sys
from pathlib import Path

from measure import HERE, LAUNCH, Command, median_seconds, scratch, spec, verdict

JOB = HERE / "workloads" / "one_all_reduce.py"

holders = [socket.create_server(("localhost", 0)) for _ in range(5)]
master, *ports = (str(holder.getsockname()[1]) for holder in holders)
os.environ["PORTS"] = " ".join(ports)
for holder in holders:
    holder.close()

torchrun = [
    str(Path(sys.executable).with_name("torchrun")),
    "--master-addr=localhost",
    f"--master-port={master}",
]
peers: dict[str, Command] = {
    "torchrun": [*torchrun, "--nproc-per-node=4", "--no-python", sys.executable, JOB],
    "an interpreter per worker": [sys.executable, HERE / "by_hand.py", "worker", "4", JOB],
}
with scratch():
    seconds = median_seconds(
        {"launch": [LAUNCH, spec("workers", "cluster: {worker: 4}"), JOB], **peers}, rounds=3
    )
for name in peers:
    verdict(f"{name} / launch", seconds[name] / seconds["launch"], at_least=2)
