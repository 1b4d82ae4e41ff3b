"""A host's tasks: starting them, carrying out orders for them, and reporting how they end."""

import contextlib
import os
import resource
import selectors
import signal
import sys
import time
from collections.abc import Callable

from launcher.agent import inspection, reaper
from launcher.agent.background import in_background
from launcher.agent.children import Child
from launcher.agent.interpreters import Interpreters
from launcher.agent.listening import ListenerWatch
from launcher.agent.relay import InputRelay
from launcher.agent.usage import UsageWatch
from launcher.records import protocol
from launcher.records.events import Exited, Message

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_FATAL = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGTERM)


class Tasks:
    def __init__(self, selector: selectors.BaseSelector, send: Callable[[Message], None]) -> None:
        self._selector, self._send = selector, send
        self._children: dict[str, Child] = {}
        self._ending: dict[Child, Exited] = {}
        self._input = InputRelay(send)
        self._usage = UsageWatch(self._all, send)
        self._listeners = ListenerWatch(send, self._ask_to_lock)
        open_files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):  # Each task costs nine descriptors.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._interpreters = Interpreters(open_files)

    def spawn(self, order: protocol.Spawn) -> None:
        children = []
        for process in order.processes:
            if earlier := self._children.get(process.task):
                reaper.kill_session(earlier.pid)  # What it forked may hold its port.
                earlier.close()
                self._ending.pop(earlier, None)
            process.own_env["LAUNCH_RUN_DIR"] = order.run_dir
            children.append(Child(process, order, self._selector, self._send))
            self._children[process.task] = children[-1]
        stdin = self._input.far_end if order.stdin_fd is None else order.stdin_fd
        self._interpreters.start(order, children, stdin)
        self._listeners.expect({each.port: each.task for each in order.processes if each.port}, order.closed)

    def obey(self, order: Message) -> None:
        if isinstance(order, protocol.Inspect):
            in_background(inspection.report, self._all(), order, self._send)
        elif isinstance(order, protocol.Input):
            self._input.chunks.put(order.data)
        elif child := self._children.get(order.task):  # Otherwise it was refused, or has been cleared.
            child.obey(order)

    def signal_scripts(self, number: int) -> None:
        for child in self._all():
            if child.is_script:
                child.signal(number)

    def expect_to_stop(self) -> None:
        """Notes that the scheduler has signalled every process."""
        for child in self._all():
            child.is_stopping = True

    def clear(self) -> None:
        reaper.kill_descendants(self._interpreters.idle_parents(), self.reap)
        for child in self._all():
            child.close()
        self._children.clear()
        self._ending.clear()

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (status := os.wait4(-1, os.WNOHANG))[0]:
                self._note_exit(*status)
        for child, exited in list(self._ending.items()):
            # A shell dies of SIGTERM at once, while the program that it started is saving its work.
            if not (child.is_command and child.is_stopping and child.has_others_in_group()):
                del self._ending[child]
                child.exited = True
                child.drain()
                self._send(exited)

    def _note_exit(self, pid: int, status: int, used: resource.struct_rusage) -> None:
        when = time.time()
        for child in self._all():
            while child.pid in (None, pid) and child.listen():
                pass
        # An interpreter that fails before it has forked takes its tasks with it.
        unborn = self._interpreters.ended(pid)
        for child in self._all():
            if not child.exited and (child.pid == pid or child in unborn):
                code, cpu_s = os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime
                if child.is_command and code - 128 in _FATAL:  # How a shell tells of its program's death.
                    code = 128 - code
                peak_mb = round(used.ru_maxrss * _RSS_UNIT / 1e6, 1)
                out_of_memory = code == -signal.SIGKILL and self._usage.has_kernel_just_killed()
                self._ending[child] = Exited(
                    code, round(cpu_s, 3), peak_mb, out_of_memory, task=child.process.task, time=when
                )

    def _all(self) -> list[Child]:
        return list(self._children.values())

    def _ask_to_lock(self) -> None:
        for child in self._all():
            child.tell(protocol.Lock())
