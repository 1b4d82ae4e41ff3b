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

from launcher import listeners
from launcher.protocol import Go, Lingering, Process, Raised
from launcher.task import hooks, imports, keras, spinning
from launcher.task.channel import Channel
from launcher.task.joining import chief, contexts, servers, sessions
from launcher.task.orders import STACK_SIGNAL, Orders
from launcher.task.tracing import functions, inputs, scheduled
from launcher.task.tracing import recorder as recording
from launcher.task.tracing.profiler import Profiler
from launcher.task.tracing.sessions import SessionTimer
from launcher.task.tracing.windows import Windows
from launcher.task.workers import implicit, own_loops
from launcher.task.workers.membership import Membership
from launcher.text import encodable, headline

_OUR_FOLDER = str(Path(__file__).parent)
_PEER_ERRORS = {"AbortedError", "CancelledError", "DeadlineExceededError", "UnavailableError"}
_PEER_WORDS = (
    "Collective ops is aborted",
    "mismatch in the collective",
    "oordination service",
    "GRPC error information",
    "Socket closed",
)


def run(orders: Orders, process: Process, channel: Channel, stack_fd: int) -> None:
    go = threading.Event()
    channel.handlers[Go] = lambda _: go.set()
    tracing = orders.start.trace
    profiler = Profiler(channel, orders.start.scratch, tracing != "all")
    windows = Windows(channel, profiler, tracing, process.lead)
    recorder = recording.active = recording.Recorder(channel, windows)
    own_servers: list[Any] = []
    membership = Membership(channel, orders.start.shared_seed, orders.start.gradient_type)
    ended_well = is_awaited = False
    faulthandler.register(STACK_SIGNAL, stack_fd)
    channel.listen_in_background()

    @atexit.register  # Registered first, so it runs after the script's own handlers.
    def finish() -> None:
        recorder.finish()
        # A peer that opens a session after this task's server has gone would wait for it for ever.
        if ended_well and (own_servers or is_awaited) and channel.connected:
            go.clear()
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            channel.send(Lingering())
            if channel.connected:
                go.wait()
            membership.finish_leaving()

    @hooks.around(os, "_exit")
    def exit_at_once(original: hooks.Function, code: int) -> None:
        try:
            recorder.finish()
        finally:
            original(code)

    def lock() -> None:
        if orders.start.closed and sys.platform == "linux":
            listeners.lock()

    def on_joined() -> None:
        lock()
        windows.joined()

    def with_tensorflow() -> None:
        servers.install(channel, lock, own_servers)
        optional: dict[str, Callable[[], None]] = {
            "Session steps are not timed": SessionTimer(channel, recorder, tracing).install,
            "tf.function steps are not timed": lambda: functions.install(recorder),
            "ClusterCoordinator steps are not timed": lambda: scheduled.install(recorder),
            "waiting for input is not timed": lambda: inputs.install(recorder),
            "eager steps are not traced": profiler.install,
            "a Session that waits for a server is not noticed": lambda: sessions.install(channel),
            "a strategy that waits for a task is not noticed": lambda: contexts.install(channel, on_joined),
            "workers look for their chief only every 30 s": chief.install,
        }
        if process.cpus:
            optional["idle threads keep spinning"] = spinning.install
        if membership.is_data_parallel:
            optional["unseeded datasets are sent by the lead"] = membership.share_dataset_seeds
            optional["a loop that is not shared out is not noticed"] = lambda: own_loops.install(membership)
            implicit.install_or_refuse(membership, own_servers)
        if membership.role.has_peers:
            membership.install()
        for loss, hook in optional.items():
            hooks.install_optional(channel, loss, hook)
        windows.allow(membership.role.has_peers)
        go.wait()

    imports.after("tensorflow", with_tensorflow)
    keras.install_on_import(recorder, membership)
    if not orders.hold_at_import:
        go.wait()
    try:
        _execute(orders.start.script, process.args or [], channel)
        ended_well = True
    except SystemExit as stop:
        ended_well = not stop.code
        raise
    finally:
        if ended_well and membership.group:  # So that no op is under way while the profiler stops.
            channel.safely(windows.finish)
        is_awaited = ended_well and membership.begin_leaving()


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
    # A collective in a `finally` fails because of the error before it, and that one is the cause.
    if _is_from_peer(error, text) and "mismatch in the collective" in text:
        earlier: BaseException | None = error
        while earlier and _is_from_peer(earlier, text):
            earlier = earlier.__context__
        if earlier:  # TensorFlow leaves it out of the traceback.
            _hide_our_frames(error := earlier)
            text = "".join(traceback.format_exception(error))
    name, message, from_peer = type(error).__name__, headline(str(error)), _is_from_peer(error, text)
    summary = f"raised {name}: {message}" if message else f"raised {name}"
    channel.send(Raised(code, encodable(summary[:300]), encodable(text[-200_000:]), from_peer))


def _is_from_peer(error: BaseException, text: str) -> bool:
    is_known = type(error).__name__ in _PEER_ERRORS or any(word in text for word in _PEER_WORDS)
    return type(error).__module__.startswith("tensorflow") and is_known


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
