"""Starting tasks: forked from a parent that has imported TensorFlow, or each in an interpreter of its own."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from launcher import codec
from launcher.agent.children import Child
from launcher.agent.forking import Way, way_to_start, way_to_start_module
from launcher.records.protocol import NOT_LEAD, Spawn
from launcher.task.orders import MOST_TASKS, Orders, with_grpc_options

# Not `-m`: the working directory must not shadow a module. The script's own folder is added later.
_BOOT = "import sys; sys.path[:] = filter(None, sys.path); from launcher.task.start import main; main()"
_NOT_INHERITED = ("TF_CONFIG", "LAUNCH_TARGET", NOT_LEAD)
Env = frozenset[tuple[str, str]]


class _Interpreter:
    def __init__(self, first: Child, order: Spawn, stdin: int, is_for_scripts: bool) -> None:
        """Starts the interpreter. Until it forks, it writes to its first child's streams."""
        self.env, self.is_for_scripts = frozenset(first.process.env.items()), is_for_scripts
        self.children: list[Child] = []
        self.requests, far_end = socket.socketpair()
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(far_end.fileno())],
                stdin=stdin,
                stdout=first.far_ends.stdout,
                stderr=first.far_ends.stderr,
                pass_fds=[far_end.fileno()],
                env=with_grpc_options(inherited | first.process.env, order.password),
                cwd=order.cwd,
                start_new_session=True,
            )

    @property
    def unborn(self) -> list[Child]:
        return [child for child in self.children if child.pid is None]

    def request(self, orders: Orders, children: Sequence[Child]) -> None:
        self.children = [*self.unborn, *children]
        far_ends = [fd for child in children for fd in child.far_ends]
        # In a file, not in arguments, where `ps` would show secrets.
        with tempfile.TemporaryFile() as file:
            file.write(codec.encode(orders))
            file.seek(0)
            with contextlib.suppress(ConnectionError):  # It has died, and reaping it tells how.
                socket.send_fds(self.requests, [b"."], [file.fileno(), *far_ends])
        for fd in far_ends:
            os.close(fd)


class Interpreters:
    """A host's interpreters. A fork parent is kept, so a restart or a replacement imports nothing."""

    def __init__(self, open_files: int) -> None:
        self._open_files = open_files
        self._alive: dict[int, _Interpreter] = {}
        self._parents: list[_Interpreter] = []

    def start(self, order: Spawn, children: Sequence[Child], stdin: int) -> None:
        way = _way(order, children)
        # A lead that has no servers to wait for need not wait for its workers' import to begin its own.
        hold_at_import = way == "early" or (way == "late" and order.is_script_once)
        groups: dict[Env | Child, list[Child]] = {}
        for child in children:
            shares = sys.platform == "linux" and (not child.is_script or way == "fork")
            groups.setdefault(frozenset(child.process.env.items()) if shares else child, []).append(child)
        for key, group in groups.items():
            fork, has_scripts = isinstance(key, frozenset), any(child.is_script for child in group)
            fitting = (
                each for each in self._parents if each.env == key and each.is_for_scripts >= has_scripts
            )
            if not (interpreter := next(fitting, None)):
                own_stdin = stdin if fork or group[0].process.lead else subprocess.DEVNULL
                interpreter = _Interpreter(group[0], order, own_stdin, has_scripts)
                self._alive[interpreter.process.pid] = interpreter
                self._parents += [interpreter] * (fork and order.may_recur)
            for at in range(0, len(group), MOST_TASKS):
                batch = group[at : at + MOST_TASKS]
                own = msgspec.structs.replace(order, processes=[child.process for child in batch])
                interpreter.request(
                    Orders(own, fork, not has_scripts, hold_at_import, self._open_files), batch
                )
            if interpreter not in self._parents:
                interpreter.requests.close()

    def ended(self, pid: int) -> list[Child]:
        """Notes a process's exit. If it was an interpreter, returns the tasks that it never started."""
        if not (interpreter := self._alive.pop(pid, None)):
            return []
        interpreter.process.returncode = 0  # Or Python would wait for a later process with that pid.
        interpreter.requests.close()
        self._parents = [each for each in self._parents if each is not interpreter]
        return interpreter.unborn

    def idle_parents(self) -> set[int]:
        return {each.process.pid for each in self._parents if not each.unborn}


def _way(order: Spawn, children: Sequence[Child]) -> Way:
    if order.script_kind == "command" or not order.script:
        return "late"
    if order.script_kind == "script":
        return way_to_start(Path(order.cwd, order.script))
    paths = {tuple(order.search_path(child.process)) for child in children if child.is_script}
    ways = {way_to_start_module(order.script, path) for path in paths}
    return ways.pop() if len(ways) == 1 else "late"
