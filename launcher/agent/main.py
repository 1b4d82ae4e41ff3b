"""The agent's loop: orders on stdin, reports on stdout. It ends its tasks when the supervisor is gone."""

import contextlib
import importlib
import os
import selectors
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from launcher.agent import host, link_tests, reaper, survey
from launcher.agent.background import in_background
from launcher.agent.files import Files
from launcher.agent.guarding import Guarding
from launcher.agent.tasks import Tasks
from launcher.errors import LaunchError
from launcher.ports import Reservations
from launcher.records import pipes, protocol
from launcher.records.events import Message
from launcher.spec import Address
from launcher.staging import sharing
from launcher.staging.stage import Stage
from launcher.staging.transfer import ToReceiver, ToSender

_SIGNALS_APART_S = 0.2


def main() -> None:
    """The one argument is how many seconds the supervisor may be silent."""
    patience_s = float(sys.argv[1])
    scratch = os.path.join(tempfile.gettempdir(), f"launch-profiles-{os.urandom(8).hex()}")
    reaper_alive = reaper.split(scratch)
    os.write(1, b"\n")  # Ends whatever a login shell printed.
    outbox = pipes.Outbox(os.dup(1))
    try:
        Agent(outbox.send, reaper_alive, scratch).serve(patience_s)
    except Exception:
        traceback.print_exc()
    finally:
        reaper.leave_nothing(scratch)
        outbox.close(timeout=1)
        os._exit(0)


class Agent:
    def __init__(self, send: Callable[[Message], None], reaper_alive: int, scratch: str) -> None:
        self._send, self._scratch = send, scratch
        self._selector = selectors.DefaultSelector()
        self._reservations = Reservations()
        self._tasks = Tasks(self._selector, self._send)
        self._guarding = Guarding(self._send)
        self._password = ""
        self._probes: dict[str, protocol.Probe] = {}  # by task; a probe ends once it is not listed
        self._order_lines = pipes.Lines()
        self._heard = time.monotonic()
        self._running = True
        self._signalled: dict[int, float] = {}
        self._files: Files | None = None
        self._listeners: link_tests.Listeners | None = None

        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._selector.register(self._signals, selectors.EVENT_READ, self._read_signals)
        self._selector.register(0, selectors.EVENT_READ, self._read_orders)
        self._selector.register(reaper_alive, selectors.EVENT_READ, lambda: self._hear_reaper(reaper_alive))

    def serve(self, patience_s: float) -> None:
        self._send(host.hello())
        while self._running and time.monotonic() - self._heard < patience_s:
            for key, _ in self._selector.select(timeout=0.5):
                if self._selector.get_map().get(key.fd) is key:  # An earlier one may have closed it.
                    key.data()
        reaper.kill_descendants()
        if self._files:
            self._files.close()

    def _read_orders(self) -> None:
        chunk = os.read(0, 1 << 18)
        if not chunk:
            self._running = False
        for order in map(protocol.decode, self._order_lines.feed(chunk)):
            try:
                self._obey(order)
            except (LaunchError, OSError) as error:
                self._send(protocol.Refused(str(error), task=order.task))
        self._heard = time.monotonic()

    def _obey(self, order: Message) -> None:
        match order:
            case protocol.Ping():
                self._send(protocol.Pong(order.time))
                self._guarding.report_addresses()
            case protocol.Identify():
                self._guarding.identify(order)
            case protocol.Identified():
                self._guarding.identified(order)
            case protocol.Reserve():
                self._reserve(order)
            case protocol.Spawn():
                self._spawn(order)
            case protocol.Probe():
                from launcher.agent import probe

                self._probes[order.task] = order
                in_background(
                    probe.watch,
                    order,
                    self._password,
                    lambda: self._probes.get(order.task) is order,
                    self._send,
                )
            case protocol.Knock():
                self._send(protocol.Knock(order.address, _answers(Address.parse(order.address))))
            case protocol.Survey():
                self._reservations.make_way()
                self._listeners = link_tests.Listeners(order.ports, order.token)
                self._send(survey.survey())
            case protocol.Dial():
                in_background(lambda: self._send(link_tests.dial(order)))
            case protocol.Clear():
                self._probes.clear()
                self._tasks.clear()
                self._send(protocol.Clear())
            case protocol.Finish():
                self._finish()
            case _ if self._files and isinstance(order, ToReceiver | ToSender):
                self._files.hear(order)
            case _:
                self._tasks.obey(order)

    def _reserve(self, order: protocol.Reserve) -> None:
        if order.guard:
            self._guarding.begin(order.guard)
            self._password = order.guard.password
        ports = {}
        # Fixed ports first, so that none of them is handed out as a free one.
        for task, port in sorted(order.ports.items(), key=lambda item: item[1] is None):
            try:
                ports[task] = self._reservations.reserve(port)
            except LaunchError as error:
                self._send(protocol.Refused(str(error), task=task))
                return
        stage = Stage(order.run_id, order.is_lasting, order.stage)
        self._files = Files(stage, self._send)
        shared = [name for name, proofs in order.proofs.items() if all(map(sharing.holds, proofs))]
        unset = [name for name in order.variables if name not in os.environ]
        self._send(protocol.Reserved(ports, shared, str(stage.path), stage.is_filled, unset))

    def _spawn(self, order: protocol.Spawn) -> None:
        order.cwd, order.scratch = os.path.expanduser(order.cwd), self._scratch
        if order.staged and self._files:
            self._files.stage.make(Path(order.cwd), Path(order.run_dir))
        if order.trial and any(process.args is not None for process in order.processes):
            Path(order.run_dir).mkdir(0o700, exist_ok=True)
        if not os.path.isdir(order.cwd):
            raise LaunchError(f"there is no folder {order.cwd}; make it, or change `workdir` in the spec")
        if self._listeners:
            self._listeners.close()
        self._reservations.make_way()
        self._guarding.spawn(order, self._tasks.spawn)
        # gRPC is slow to import, so that is done while the tasks import TensorFlow.
        in_background(importlib.import_module, "launcher.agent.probe")

    def _finish(self) -> None:
        reaper.kill_descendants()
        if self._files:
            self._files.finish(self._leave)
        else:
            self._leave(protocol.Finish())

    def _leave(self, answer: protocol.Finish) -> None:
        """Answers and exits without waiting for EOF, which srun does not pass on for a cancelled job."""
        self._send(answer)
        self._running = False

    def _hear_reaper(self, pipe: int) -> None:
        self._running &= bool(numbers := os.read(pipe, 4096))
        for number in set(numbers):
            if number == signal.SIGTERM:
                self._send(protocol.Signalled(number, direct=False))
            else:
                in_background(self._pass_on, number)

    def _pass_on(self, number: int) -> None:
        """Forwards a signal to the scripts, unless the scheduler has signalled every process itself."""
        time.sleep(_SIGNALS_APART_S)
        if time.monotonic() - self._signalled.get(number, float("-inf")) > 3 * _SIGNALS_APART_S:
            self._tasks.signal_scripts(number)

    def _read_signals(self) -> None:
        for number in set(os.read(self._signals, 4096)):
            if number in reaper.STOP_SIGNALS:
                self._send(protocol.Signalled(number, direct=True))
                self._tasks.expect_to_stop()
            elif number in protocol.USER_SIGNALS:
                self._signalled[number] = time.monotonic()
        self._tasks.reap()


def _answers(address: Address) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((address.host, address.port or 0), 0.2):
        return True
    return False
