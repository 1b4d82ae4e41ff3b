"""The agent's loop: orders on stdin, reports on stdout. It ends its tasks when the supervisor is gone."""

import contextlib
import functools
import importlib
import os
import re
import resource
import selectors
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from launcher import __version__, files, protocol, versions
from launcher.agent import doorman, usage, warden
from launcher.agent.children import Child, Spawner
from launcher.agent.ports import Reservations
from launcher.agent.relay import InputRelay, OutputRelay
from launcher.agent.stage import Stage
from launcher.errors import LaunchError
from launcher.events import Exited, Message, Started
from launcher.task.orders import STACK_SIGNAL

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_SIGNALS_APART_S = 0.2
_REPORTED_ENV = (
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def main() -> None:
    """The one argument is how many seconds the supervisor may be silent."""
    patience_s = float(sys.argv[1])
    scratch = os.path.join(tempfile.gettempdir(), f"launch-profiles-{os.urandom(8).hex()}")
    warden_alive = warden.split(scratch)
    os.write(1, b"\n")  # Ends whatever a login shell printed.
    outbox = protocol.Outbox(os.dup(1))
    try:
        Agent(outbox.send, warden_alive, scratch).serve(patience_s)
    except Exception:
        traceback.print_exc()
    finally:
        warden.leave_nothing(scratch)
        outbox.close(timeout=1)
        os._exit(0)


def hello() -> protocol.Hello:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # A container's CPU quota, if it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    env = {name: os.environ[name] for name in _REPORTED_ENV if name in os.environ}
    caller = os.environ.get("SSH_CONNECTION", "").partition(" ")[0] or None
    return protocol.Hello(
        socket.gethostname(), cores, env, __version__, versions.tensorflow(), caller, _cpus()
    )


def _cpus() -> list[int]:
    def core(cpu: int) -> int:
        with contextlib.suppress(OSError, ValueError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
            return int(re.split("[,-]", siblings)[0])
        return cpu

    return sorted(sorted(os.sched_getaffinity(0)), key=core) if sys.platform == "linux" else []


class Agent:
    def __init__(self, send: Callable[[Message], None], warden_alive: int, scratch: str) -> None:
        self._send, self._scratch = send, scratch
        self._selector = selectors.DefaultSelector()
        self._reservations = Reservations()
        self._ports: dict[str, int] = {}
        self._children: dict[str, Child] = {}
        self._interpreters: dict[int, list[Child]] = {}
        self._relays: dict[str, dict[protocol.Stream, OutputRelay]] = {}
        self._channel_lines: dict[str, protocol.Lines] = {}
        self._order_lines = protocol.Lines()
        self._heard = time.monotonic()
        self._running = True
        self._signalled: dict[int, float] = {}
        self._stage: Stage | None = None
        self._input = InputRelay(send)

        self._open_files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):  # Each task costs nine descriptors.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._selector.register(self._signals, selectors.EVENT_READ, self._read_signals)
        self._selector.register(0, selectors.EVENT_READ, self._read_orders)
        self._selector.register(warden_alive, selectors.EVENT_READ, lambda: self._hear_warden(warden_alive))

    def serve(self, patience_s: float) -> None:
        self._send(hello())
        while self._running and time.monotonic() - self._heard < patience_s:
            for key, _ in self._selector.select(timeout=0.5):
                key.data()
        warden.kill_descendants()
        if self._stage:
            self._stage.remove(unless_needed=True)

    def _stop(self) -> None:
        self._running = False

    def _read_orders(self) -> None:
        chunk = os.read(0, 1 << 18)
        if not chunk:
            self._stop()
        for line in self._order_lines.feed(chunk):
            order = protocol.decode(line)
            if order.task and order.task not in self._relays and not isinstance(order, protocol.Probe):
                continue  # For a task that was refused.
            try:
                self._obey(order)
            except (LaunchError, OSError) as error:
                self._send(protocol.Refused(str(error), task=order.task))
        self._heard = time.monotonic()

    def _obey(self, order: Message) -> None:
        match order:
            case protocol.Ping():
                self._send(protocol.Pong(order.time))
            case protocol.Reserve():
                self._reserve(order)
            case protocol.Start():
                self._start(order)
            case protocol.Probe():
                from launcher import probe

                _in_background(probe.watch, order, self._freeze_timeout, self._send)
            case protocol.Signal():
                self._children[order.task].signal(order.number)
            case protocol.ShowStack():
                if (child := self._children[order.task]).pid and not child.exited:
                    os.kill(child.pid, STACK_SIGNAL)
            case protocol.Input():
                self._input.chunks.put(order.data)
            case protocol.Written():
                self._relays[order.task][order.stream].written(order.count)
            case protocol.CloseStdout():
                self._relays[order.task]["stdout"].close()
            case protocol.File() if self._stage:
                self._stage.receive(order)
                self._send(protocol.Pong(order.time))  # Pings are held up behind the files.
            case protocol.Discard() if self._stage:
                self._stage.remove()
                self._stop()
            case protocol.Finish():
                self._finish(order)
            case _:
                self._tell(self._children[order.task], order)

    def _tell(self, child: Child, message: Message) -> None:
        with contextlib.suppress(OSError):  # Dead or frozen, which is reported elsewhere.
            child.channel.send(protocol.encode(message), socket.MSG_DONTWAIT)

    def _reserve(self, order: protocol.Reserve) -> None:
        # Fixed ports first, so that none of them is handed out as a free one.
        for task, port in sorted(order.ports.items(), key=lambda item: item[1] is None):
            try:
                self._ports[task] = self._reservations.reserve(port)
            except LaunchError as error:
                self._send(protocol.Refused(str(error), task=task))
                return
        self._stage = stage = Stage(order.run_id)
        shared = [path for path, mark in order.landmarks.items() if mark and files.fingerprint(path) == mark]
        self._send(protocol.Reserved(self._ports, shared, str(stage.path), stage.is_filled))

    def _start(self, order: protocol.Start) -> None:
        self._freeze_timeout = order.freeze_timeout
        order.cwd, order.scratch = os.path.expanduser(order.cwd), self._scratch
        if order.staged and self._stage:
            for folder in (order.cwd, order.run_dir):
                if Path(folder).is_relative_to(self._stage.path):
                    Path(folder).mkdir(0o700, parents=True, exist_ok=True)
            self._stage.seal()
        if not os.path.isdir(order.cwd):
            raise LaunchError(f"there is no folder {order.cwd}; make it, or change `workdir` in the spec")
        for process in order.processes:
            task = process.task
            process.own_env["LAUNCH_RUN_DIR"] = order.run_dir
            child = self._children[task] = Child(process, order.terminals)
            self._channel_lines[task] = protocol.Lines()
            self._selector.register(
                child.channel, selectors.EVENT_READ, functools.partial(self._listen, child)
            )
            self._relays[task] = {
                stream: OutputRelay(task, stream, fd, self._selector, self._send)
                for stream, fd in child.streams.items()
            }
        children = list(self._children.values())
        stdin = self._input.far_end if order.stdin_fd is None else order.stdin_fd
        self._spawner = Spawner(order, stdin, self._open_files)
        self._interpreters = self._spawner.spawn(children)
        # gRPC is slow to import, so that is done while the tasks import TensorFlow.
        _in_background(importlib.import_module, "launcher.probe")
        _in_background(usage.watch, children, order.freeze_timeout, self._send)
        if sys.platform == "linux":
            _in_background(doorman.watch, self._ports, order.closed, self._send, self._ask_to_lock)
        else:
            for task in self._ports:
                self._send(protocol.Listening(task=task))

    def _ask_to_lock(self) -> None:
        for child in self._children.values():
            self._tell(child, protocol.Lock())

    def _listen(self, child: Child) -> bool:
        """Pass on what a task says. False if there was nothing."""
        try:
            chunk = child.channel.recv(1 << 18, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            chunk = b""
        if not chunk:
            with contextlib.suppress(KeyError):
                self._selector.unregister(child.channel)
        for line in filter(None, self._channel_lines[child.process.task].feed(chunk)):
            message = protocol.decode_from_task(line, child.process.task)
            if isinstance(message, Started):
                if child.pid:
                    continue
                child.pid = message.pid
            elif isinstance(message, protocol.Raised):
                self._drain(child)  # What it printed before the error comes before the error.
            self._send(message)
        return bool(chunk)

    def _drain(self, child: Child) -> None:
        for relay in self._relays[child.process.task].values():
            relay.drain()

    def _hear_warden(self, pipe: int) -> None:
        if not (numbers := os.read(pipe, 4096)):
            self._stop()
        for number in set(numbers):
            if number == signal.SIGTERM:
                self._send(protocol.Signalled(number, direct=False))
            else:
                _in_background(self._pass_on, number)

    def _pass_on(self, number: int) -> None:
        """Unless the scheduler has signalled every process, and so the scripts too."""
        time.sleep(_SIGNALS_APART_S)
        if time.monotonic() - self._signalled.get(number, float("-inf")) > 3 * _SIGNALS_APART_S:
            for child in self._children.values():
                if child.process.args is not None:
                    child.signal(number)

    def _read_signals(self) -> None:
        for number in set(os.read(self._signals, 4096)):
            if number in warden.STOP_SIGNALS:
                self._send(protocol.Signalled(number, direct=True))
            elif number in protocol.USER_SIGNALS:
                self._signalled[number] = time.monotonic()
        with contextlib.suppress(ChildProcessError):
            while (status := os.wait4(-1, os.WNOHANG))[0]:
                self._reaped(*status)

    def _reaped(self, pid: int, status: int, used: resource.struct_rusage) -> None:
        when = time.time()
        for child in self._children.values():
            while child.pid in (None, pid) and self._listen(child):
                pass
        # An interpreter that fails before it has forked takes its tasks with it.
        unborn = [child for child in self._interpreters.pop(pid, []) if child.pid is None]
        for child in self._children.values():
            if not child.exited and (child.pid == pid or child in unborn):
                child.exited = True
                self._drain(child)
                code, cpu_s = os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime
                peak_mb = used.ru_maxrss * _RSS_UNIT / 1e6
                self._send(
                    Exited(code, round(cpu_s, 3), round(peak_mb, 1), task=child.process.task, time=when)
                )

    def _finish(self, order: protocol.Finish) -> None:
        """We then leave unasked: once a job is cancelled, srun no longer passes on the end of stdin."""
        warden.kill_descendants()
        for child in self._children.values():
            self._drain(child)
        stage = self._stage if self._stage and self._stage.is_filled else None
        with_files = bool(order.with_files and stage and stage.send_output(self._send))
        self._send(protocol.Finish(with_files))
        self._running = with_files


def _in_background(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
