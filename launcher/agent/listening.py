"""Polls for new listening sockets: to report the tasks' own, and to lock ports where there is no guard."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable

import psutil

from launcher.agent.background import in_background
from launcher.guard import listeners, loopback, sockets
from launcher.records.events import Message, Notice
from launcher.records.protocol import Listening

_INTERVAL_S = 0.05
_WARN_AFTER_S = 3


class ListenerWatch:
    def __init__(self, send: Callable[[Message], None], ask_tasks: Callable[[], None]) -> None:
        """`ask_tasks` has each task lock its own ports, for systems where we cannot copy its sockets."""
        self._send, self._ask_tasks = send, ask_tasks
        self._unopened: dict[int, str] = {}  # tasks, by their ports
        self._locks = False
        self._has_work = threading.Event()
        self._judged: set[int] = set()
        self._first_seen: dict[int, float] = {}
        in_background(self._watch)

    def expect(self, ports: dict[int, str], locks: bool) -> None:
        self._unopened.update(ports)
        self._locks = locks
        self._has_work.set()

    def _watch(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            try:
                if sys.platform == "linux":
                    while self._locks or self._unopened:
                        self._look()
                        time.sleep(_INTERVAL_S)
                    continue
            except OSError as error:
                if self._locks:
                    text = f"ports that scripts open may be reachable from other hosts: {error.strerror}"
                    self._send(Notice(text))
            while self._unopened:  # We cannot tell, so nobody is to be blamed for it.
                self._send(Listening(task=self._unopened.popitem()[1]))

    def _look(self) -> None:
        exposed = {}
        for listener in sockets.listeners():
            if task := self._unopened.pop(listener.port, None):
                self._send(Listening(task=task))
            if self._locks and not (listener.has_device or sockets.is_loopback(listener.host)):
                exposed[listener.inode] = listener.port
        self._judged &= set(exposed)
        if new := set(exposed) - self._judged:
            ours = _lock_owners(new)
            self._judged |= new - ours
            for inode in ours & set(self._first_seen):
                self._ask_tasks()
                if time.monotonic() - self._first_seen[inode] > _WARN_AFTER_S:
                    self._judged.add(inode)
                    self._send(Notice(f"port {exposed[inode]} is open to other hosts: cannot lock it"))
            self._first_seen = {inode: self._first_seen.get(inode, time.monotonic()) for inode in ours}


def _lock_owners(inodes: set[int]) -> set[int]:
    """Lock the descendants that own any of these sockets, and return the sockets that they own."""
    ours: set[int] = set()
    for process in psutil.Process().children(recursive=True):
        if owned := inodes & set(sockets.of_process(process.pid).values()):
            ours |= owned
            with contextlib.suppress(OSError):
                loopback.lock(process.pid, functools.partial(listeners.borrow, process.pid))
    return ours
