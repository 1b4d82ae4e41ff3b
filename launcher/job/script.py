"""Running JOB.py as `python JOB.py` would."""

import atexit
import builtins
import contextlib
import faulthandler
import importlib.machinery
import io
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.job import connections, functions, steps
from launcher.job.channel import Channel
from launcher.job.orders import STACK_SIGNAL, Orders
from launcher.job.profiler import Profiler
from launcher.job.sessions import SessionTimer
from launcher.job.windows import Windows
from launcher.protocol import Go, Lingering, Process, Raised
from launcher.text import encodable, headline

_OUR_FOLDER = str(Path(__file__).parent)
_PEER_ERRORS = {"AbortedError", "CancelledError", "DeadlineExceededError", "UnavailableError"}
_PEER_WORDS = ("Collective ops is aborted", "oordination service", "GRPC error information", "Socket closed")


def run(orders: Orders, process: Process, channel: Channel, stack_fd: int) -> None:
    go = threading.Event()
    channel.handlers[Go] = lambda _: go.set()
    profiler = Profiler(channel)
    tracing = orders.start.trace
    windows = Windows(channel, profiler, tracing if process.lead else "off")
    recorder = steps.active = steps.Recorder(channel, windows)
    servers: list[Any] = []
    ended_well = False
    faulthandler.register(STACK_SIGNAL, stack_fd)
    channel.listen_in_background()

    @atexit.register  # Registered first, so it runs after the script's own handlers.
    def finish() -> None:
        recorder.finish()
        # A peer that opens a session after this task's server has gone would wait for it for ever.
        if ended_well and servers and channel.connected:
            go.clear()
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            channel.send(Lingering())
            go.wait()

    def with_tensorflow() -> None:
        SessionTimer(channel, recorder, tracing).install()
        functions.install(recorder)
        connections.install(channel, windows, orders.start.closed, servers)
        profiler.give_way_to_script()
        windows.allow()
        go.wait()

    if orders.fork:
        with_tensorflow()
    else:
        sys.meta_path.insert(0, _AfterImport("tensorflow", with_tensorflow))
        if not orders.hold_at_import:
            go.wait()
    try:
        _execute(orders.start.script, process.args or [], channel)
        ended_well = True
    except SystemExit as stop:
        ended_well = not stop.code
        raise


def _execute(script: str, args: list[str], channel: Channel) -> None:
    path = os.path.join(os.getcwd(), script)
    main = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    vars(main)["__annotations__"] = {}
    sys.modules["__main__"] = main
    sys.argv[:] = [script, *args]
    sys.orig_argv[1:] = sys.argv
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a killed task would lose its last lines.
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        # Said now, because the interpreter's exit hangs for minutes once a peer is gone.
        if code := (stop.code % 256 if isinstance(stop.code, int) else int(stop.code is not None)):
            channel.send(Raised(code, f"exited with code {code}", "", from_peer=False))
        raise
    except BaseException as error:
        code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        _report(error, code, channel)
        sys.exit(code)


def _report(error: BaseException, code: int, channel: Channel) -> None:
    """The supervisor decides whose traceback is the cause, and shows that one alone."""
    _hide_our_frames(error)
    text = "".join(traceback.format_exception(error))
    if sys.excepthook is not sys.__excepthook__ or not channel.connected:
        sys.excepthook(type(error), error, error.__traceback__)
    name = type(error).__name__
    message = headline(str(error))
    is_tensorflows = type(error).__module__.startswith("tensorflow")
    from_peer = is_tensorflows and (name in _PEER_ERRORS or any(word in text for word in _PEER_WORDS))
    summary = f"raised {name}: {message}" if message else f"raised {name}"
    channel.send(Raised(code, encodable(summary[:300]), encodable(text[-200_000:]), from_peer))


def _hide_our_frames(error: BaseException) -> None:
    kept = None
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
            kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept


class _AfterImport:
    """An import hook that calls back once a module has been imported, and then removes itself."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: types.ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._callback()

            spec.loader.exec_module = execute_and_call_back
        return spec
