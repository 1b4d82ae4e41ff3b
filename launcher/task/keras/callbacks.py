"""For a script on every worker: callbacks that only show or log run on the lead, and the rest everywhere."""

import contextlib
import os
from pathlib import Path
from typing import Any

from launcher.collectives.group import Group
from launcher.internals.keras3 import KerasAdapter, is_callback, is_progress_bar
from launcher.task.workers import files

_ONCE = ("TensorBoard", "RemoteMonitor", "BackupAndRestore", "CSVLogger")


class Callbacks:
    def __init__(self, group: Group, adapter: KerasAdapter, given: Any) -> None:
        self._group = group
        is_list = isinstance(given, adapter.keras.callbacks.CallbackList)
        every = given.callbacks if is_list else given
        if not isinstance(every, list | tuple):
            every = [] if given is None else [given]
        of_lead = group.broadcast({_kind(each) for each in every} - {None})
        self.kept = [each for each in every if group.is_lead or _kind(each) not in of_lead]
        self._logs = sorted(kind[1] for kind in of_lead if kind and kind[0] == "CSVLogger")
        self._dropped = {_kind(each) for each in every} & of_lead
        if is_list:
            given.callbacks, self.kept = self.kept, given

    def copy_logs(self) -> None:
        """Copies the lead's CSV logs to workers with another disk, whose scripts may go on to read them."""
        for name in self._logs:
            content = self._group.broadcast(_read(name) if self._group.is_lead else None)
            if ("CSVLogger", name) in self._dropped and content is not None and _read(name) != content:
                files.write_atomically(name, lambda path, content=content: Path(path).write_bytes(content))  # type: ignore[misc]


def _kind(callback: Any) -> tuple[str, str] | None:
    if is_progress_bar(callback):
        return "progress bar", ""
    name = next((each for each in _ONCE if is_callback(callback, each)), None)
    return (name, os.fspath(callback.filename) if name == "CSVLogger" else "") if name else None


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return None
