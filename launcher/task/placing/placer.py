"""One script's placement: the task of each name, and which names the script has turned out to have."""

import difflib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from launcher.errors import BAD_INPUT
from launcher.internals import graphs
from launcher.placement import grouping
from launcher.placement.names import Names
from launcher.records.placement import HOME, REST, Node, Placement
from launcher.records.protocol import Raised, Spawn
from launcher.task.api import devices_of
from launcher.task.channel import Channel
from launcher.text import encodable, listing

_SMALL_BYTES = 1 << 14


class Placer:
    def __init__(self, spawn: Spawn, channel: Channel) -> None:
        self.placement, self.trial, self.cluster = spawn.placement or Placement(), spawn.trial, spawn.cluster
        self.channel, self.servers = channel, devices_of(spawn.cluster, None)
        self.names = Names(set(self.placement.tasks) - {REST})
        self.keeps_devices = REST not in self.placement.tasks
        self.moves_nothing = self.placement == Placement()
        self.chunks: dict[str, int] = {}  # for each recurrent stack that the script has run
        self.was_on_one_task: bool | None = None  # True for a Session on the cluster with no devices.
        self._paths: dict[str, None] = {}
        self._bytes = dict.fromkeys(self.servers, 0.0)
        self._last_task = self.servers[0]

    def task_of(self, key: str) -> str:
        tasks = self.placement.tasks
        return tasks.get(key) or (tasks.get(REST, self.servers[0]) if key == REST else key)

    def named(self, path: str) -> str | None:
        self._paths[path] = None
        return self.placement.tasks[name] if (name := self.names.best(path)) else None

    def tasks(self, nodes: Sequence[Node]) -> list[str]:
        self._paths |= dict.fromkeys(node.path for node in nodes)
        return list(map(self.task_of, grouping.keys(nodes, self.names, self.keeps_devices)))

    def spread(self, size: int) -> str | None:
        """Picks a variable's task in a trial under a memory limit. A bias goes with its kernel."""
        if not (shares := self.trial and self.trial.spread):
            return None
        if size > _SMALL_BYTES:
            self._last_task = min(self.servers, key=lambda task: (self._bytes[task] + size) / shares[task])
        self._bytes[self._last_task] += size
        return self._last_task

    def check_names(self) -> None:
        met = {name for path in self._paths for name in self.names.all(path)} | {REST}
        for name in self.placement.tasks:
            if name not in met:
                self._refuse_name(name, "layer, scope or variable", self._known(name.count("/") + 1))
        for name in self.placement.chunks:
            if name not in self.chunks:
                self._refuse_name(name, "launcher.recurrent stack", list(self.chunks))

    def refuse(self, reason: str, advice: str) -> NoReturn:
        """Ends the process. It raises nothing, since the script might catch that and then run unplaced."""
        sys.stdout.flush()
        self.channel.send(Raised(BAD_INPUT, encodable(reason), "", False, advice=encodable(advice)))
        os._exit(BAD_INPUT)

    def _known(self, length: int) -> list[str]:
        paths = (path.split("/") for path in self._paths if path)
        return list({"/".join(parts[at : at + length]): None for parts in paths for at in range(len(parts))})

    def _refuse_name(self, name: str, what: str, known: list[str]) -> NoReturn:
        near = difflib.get_close_matches(name, known, 5)
        advice = f"Near names: {listing(near)}." if near else f"The job has: {listing(known, 20) or 'none'}."
        self.refuse(f"has no {what} named '{name}', which the placement names", advice)


def move(ops: Iterable[Any], tasks: Iterable[str], home: str | None) -> None:
    """Puts each op on its task, on the same kind of device. With no `home`, those for home stay put."""
    import tensorflow as tf

    for op, task in zip(ops, tasks, strict=True):
        if (job := home if task == HOME else task) is not None:
            device = job
            if op.device:
                own = tf.DeviceSpec.from_string(op.device).replace(job=None, replica=None, task=None)
                device += own.to_string()
            if device != op.device:
                graphs.set_device(op, device)
