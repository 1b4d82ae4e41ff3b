"""The line that shows how a run is doing."""

import time

from launcher.supervisor.roster import Roster
from launcher.text import listing, number, short_name
from launcher.timing.ledger import Ledger

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧"


def line(phase: str, roster: Roster, ledger: Ledger) -> str:
    elapsed_s = time.time() - ledger.began
    parts = [
        f"{_SPINNER[int(elapsed_s * 2) % len(_SPINNER)]} {int(elapsed_s) // 60}:{int(elapsed_s) % 60:02}"
    ]
    up = roster.where(
        lambda member: member.ready and member.link.is_up and not (member.exit or member.frozen)
    )
    if phase == "starting":
        missing = [short_name(member.task.name) for member in roster.where(lambda member: not member.ready)]
        return f"{parts[0]}  starting: {len(up)}/{len(roster)} tasks ready, waiting for {listing(missing, 4)}"
    if phase != "running":
        parts.append(phase)
    elif pace := ledger.steps.pace():
        parts.append(pace)
    elif roster.where(lambda member: member.joining):
        parts.append("joining the cluster")
    parts.append(f"{len(up)}/{len(roster)} tasks up")
    parts += [f"{row.name} {number(row.last)}" for row in ledger.metrics.rows()[:2]]
    return "  ".join(parts)
