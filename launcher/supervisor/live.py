"""The line that shows how a run is doing."""

import time

from launcher.supervisor.cluster import ClusterState
from launcher.supervisor.policy import Phase
from launcher.supervisor.tasks import State
from launcher.text import listing, number, short_name
from launcher.timing.ledger import Ledger

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧"


def line(phase: Phase, cluster: ClusterState, ledger: Ledger) -> str:
    elapsed_s = ledger.elapsed_s(time.time())
    parts = [
        f"{_SPINNER[int(elapsed_s * 2) % len(_SPINNER)]} {int(elapsed_s) // 60}:{int(elapsed_s) % 60:02}"
    ]
    up = cluster.where(lambda task: State.READY <= task.state < State.FROZEN)
    count = f"{len(up)}/{len(cluster.tasks or cluster.planned)} tasks"
    if phase < Phase.RUNNING:
        missing = [short_name(task.name) for task in cluster.where(lambda task: task.state < State.READY)]
        missing += [host.name for host in cluster.hosts.values() if host.is_joining]
        return f"{parts[0]}  starting: {count} ready, waiting for {listing(missing, 4)}"
    if phase is not Phase.RUNNING:
        parts.append("restarting" if phase is Phase.BACKING_OFF else "stopping")
    elif pace := ledger.steps.pace():
        parts.append(pace)
    elif cluster.where(lambda task: task.joining):
        parts.append("joining the cluster")
    parts.append(f"{count} up")
    parts += [f"{row.name} {number(row.last)}" for row in ledger.metrics.rows()[:2]]
    return "  ".join(parts)
