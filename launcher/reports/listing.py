"""What `launch list` prints. It reads only the ends of each event log, so it is quick."""

import shlex
import time
from typing import NamedTuple

from launcher import run_lock
from launcher.errors import InputError
from launcher.records.events import RunEnded
from launcher.run_folder import RunFolder
from launcher.text import columns, printable, shorten


class _Row(NamedTuple):
    folder: RunFolder
    status: str
    began: float
    last_heard: float
    command: str


def status(folder: RunFolder) -> str:
    if run_lock.is_live(folder):
        return "running"
    if not isinstance(end := folder.last_event(), RunEnded):
        return "killed"
    return f"failed ({end.exit_code})" if end.status == "failed" else end.status


def describe() -> str:
    found = sorted(map(_row, RunFolder.all()), key=lambda row: (row.status != "running", -row.last_heard))
    if not found:
        return "No run was started from this folder."
    rows = [
        [str(row.folder.path), row.status, _when(row.began), _when(row.last_heard), shorten(row.command, 80)]
        for row in found
    ]
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    return columns([["run", "status", "began", "last heard", "command"], *cells])


def _row(folder: RunFolder) -> _Row:
    try:
        first, last = folder.first_event(), folder.last_event()
        command = shlex.join(first.command) if first else ""
        return _Row(folder, status(folder), first.time if first else 0, last.time if last else 0, command)
    except (OSError, InputError) as error:
        return _Row(folder, "unreadable", 0, 0, str(error))


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else "-"
