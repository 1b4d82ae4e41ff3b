"""Running a script or a module in a task, with our hooks installed."""

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from launcher.guard import loopback
from launcher.internals import hooks, table
from launcher.program import Home
from launcher.records.protocol import Abandon, Exiting, Go, Lingering, Process, Raised
from launcher.task import (
    awareness,
    exceptions,
    features,
    gpu_check,
    imports,
    keras,
    lead,
    main_module,
    spinning,
)
from launcher.task.channel import Channel
from launcher.task.joining import chief, config, contexts, coordinators, servers, sessions, slurm
from launcher.task.orders import STACK_SIGNAL, Orders
from launcher.task.stacks import Inspector
from launcher.task.tracing import functions, inputs, lines, scheduled
from launcher.task.tracing import recorder as recording
from launcher.task.tracing.profiler import Profiler
from launcher.task.tracing.sessions import SessionTimer
from launcher.task.tracing.windows import Windows
from launcher.task.workers import implicit, leading, own_loops, vocabularies
from launcher.task.workers.membership import Membership
from launcher.task.workers.snapshot_store import SnapshotStore


def run(orders: Orders, process: Process, channel: Channel, stack_fd: int) -> None:
    go = threading.Event()
    channel.handlers[Go] = lambda _: go.set()
    tracing = orders.spawn.trace
    profiler = Profiler(channel, orders.spawn.scratch, tracing != "all")
    windows = Windows(channel, profiler, tracing, process.lead)
    recorder = recording.active = recording.Recorder(channel, windows)
    timer = SessionTimer(channel, recorder, tracing)
    placing = None
    if orders.spawn.placement is not None:
        from launcher.task.placing import Placing

        placing = Placing(orders.spawn, channel, recorder, timer)
    own_servers: list[Any] = []
    membership = Membership(channel, orders.spawn)
    if orders.spawn.is_script_once and membership.role.has_peers:
        leading.active = leading.Leading(membership.role, membership.store, membership.notices, orders.spawn)
        leading.active.is_restarted = os.environ["LAUNCH_ATTEMPT"] != "0"
        if orders.spawn.snapshots:
            leading.active.snapshots = SnapshotStore(
                channel, membership.notices.warn, leading.active.is_restarted
            )
    ended_well = is_awaited = False
    faulthandler.register(STACK_SIGNAL, stack_fd)
    orders.spawn.cwd = os.getcwd()  # With its links resolved, as in tracebacks.
    home = lines.home = orders.spawn.home(process)
    Inspector(channel, home)
    config.watch(channel)
    channel.handlers[Abandon] = _die_unless_handled
    channel.listen_in_background()

    @atexit.register  # Registered first, so it runs after the script's own handlers.
    def finish() -> None:
        recorder.finish()
        if leading.active:
            leading.active.close()
            if leading.active.snapshots and not ended_well:
                leading.active.snapshots.flush()
        # A peer that opens a session after this task's server has gone would wait for it for ever.
        if ended_well and (own_servers or is_awaited) and channel.connected:
            go.clear()
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            channel.send(Lingering())
            if channel.connected:
                go.wait()
            membership.finish_leaving()
        else:
            channel.send(Exiting())

    @hooks.around(os, "_exit")
    def exit_at_once(original: hooks.Function, code: int) -> None:
        try:
            recorder.finish()
        finally:
            original(code)

    def lock() -> None:
        if orders.spawn.closed and sys.platform == "linux":
            loopback.lock()

    def on_joined() -> None:
        lock()
        windows.joined()

    def with_tensorflow() -> None:
        gpu_check.require(process, channel)
        wanted: list[features.Installer] = [
            (table.OWN_SERVERS, lambda: servers.install(channel, lock, own_servers)),
            (table.SESSION_STEPS, timer.install),
            (table.FUNCTION_STEPS, lambda: functions.install(recorder)),
            (table.SCHEDULED_STEPS, lambda: scheduled.install(recorder)),
            (table.INPUT_WAITS, lambda: inputs.install(recorder)),
            (table.PROFILING, profiler.install),
            (table.INSPECTING, lambda: None),
            (table.SESSION_JOINING, lambda: sessions.install(channel)),
            (table.EAGER_JOINING, lambda: contexts.install(channel, on_joined)),
            (table.SLURM_RESOLVER, slurm.install),
            (table.WAITING_FOR_CHIEF, chief.install),
            (table.COORDINATOR_EXIT, coordinators.install),
        ]
        if process.cpus or membership.is_data_parallel:
            wanted.append((table.NO_SPINNING, spinning.install))
        if membership.seeds:
            wanted.append((table.SEEDS, membership.seeds.install))
        if membership.is_data_parallel:
            implicit.install_or_refuse(membership, own_servers)
            wanted.append((table.OWN_LOOPS, lambda: own_loops.install(membership)))
        if membership.has_other_scripts:
            wanted += [(table.EVERY_WORKER, membership.install), (table.VOCABULARIES, vocabularies.install)]
        if leading.active:
            wanted.append((table.LEADING, leading.install))
            wanted.append((table.DEVICE_SUMS, leading.active.enable_devices_at_first_op))
        features.install(channel, wanted)
        if placing:
            placing.install()
        windows.allow(membership.role.has_peers)
        go.wait()

    imports.after("tensorflow", with_tensorflow)
    lead.join(membership.store)
    if orders.spawn.is_script_once:  # After the other hooks, so that it sees who calls.
        awareness.watch(channel, orders.spawn.rank_variables)
    keras.install_on_import(recorder, membership)
    if not orders.hold_at_import:
        go.wait()
    try:
        _execute(main_module.prepare(orders.spawn, process.args or []), channel, home)
        ended_well = True
    except SystemExit as stop:
        ended_well = not stop.code
        raise
    finally:
        if ended_well and placing:
            placing.watch.finish()
        # Now, so that no op is under way while the profiler stops.
        if ended_well and (membership.barrier or leading.active):
            channel.safely(windows.finish)
        is_awaited = ended_well and membership.begin_leaving()


def _die_unless_handled(_: Abandon) -> None:
    """Ends a script with no SIGTERM handler. MultiWorkerMirroredStrategy swallows the signal."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        os.kill(os.getpid(), signal.SIGKILL)


def _execute(main: Callable[[], object], channel: Channel, home: Home) -> None:
    try:
        main()
    except SystemExit as stop:
        # Said now, because the interpreter's exit hangs for minutes once a peer is gone.
        if code := (stop.code % 256 if isinstance(stop.code, int) else int(stop.code is not None)):
            channel.send(Raised(code, f"exited with code {code}", "", from_peer=False))
        raise
    except BaseException as error:
        code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        exceptions.report(error, code, channel, home)
        sys.exit(code)
