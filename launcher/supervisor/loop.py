"""The one loop: it feeds messages to the policy, and carries out its orders."""

import contextlib
import queue
import time
from collections.abc import Callable

from launcher.errors import LaunchError
from launcher.records import protocol
from launcher.records.events import Event, Exited, Message, Notice
from launcher.staging.workdirs import Heard
from launcher.supervisor import identities, live, orders
from launcher.supervisor.journal import Journal
from launcher.supervisor.links import Inbox, Links
from launcher.supervisor.output import TaskOutput
from launcher.supervisor.policy import Phase, Policy
from launcher.supervisor.relays import KeyValueStore, StdinRelay, WindowRelay
from launcher.supervisor.spawning import Spawner

_TICK_S, _BUSY_TICK_S = 0.25, 0.03
_PING_S = 0.5
_SUSPENDED_AFTER_S = 3


class Loop:
    def __init__(
        self,
        policy: Policy,
        inbox: Inbox,
        links: Links,
        spawner: Spawner,
        journal: Journal,
        tell_caller: Callable[[protocol.KeyValue], None],
    ) -> None:
        self._policy, self._cluster, self._tell_caller = policy, policy.cluster, tell_caller
        self._inbox, self._links, self._spawner, self._journal = inbox, links, spawner, journal
        self._stdin = StdinRelay()
        self._outputs: dict[str, TaskOutput] = {}
        self._windows, self._store = WindowRelay(self._cluster, self._tell), KeyValueStore(self._tell)
        self._is_flushing = False
        self._ticked = self._pinged = time.monotonic()
        self._suspended_s = 0.0
        links.forgive_silence()

    def run(self, on_running: Callable[[], None], first: Message | None = None) -> orders.Outcome:
        try:
            self._decide(first or orders.Tick())
            while (phase := self._policy.phase) is not Phase.ENDED:
                self._turn(_TICK_S if phase is Phase.RUNNING else _BUSY_TICK_S)
                if phase < Phase.RUNNING <= self._policy.phase < Phase.BLAMING:
                    on_running()
        finally:
            self._finish_outputs()
        return self._policy.outcome

    def _turn(self, tick_s: float) -> None:
        received = None
        if (left_s := self._ticked + tick_s - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                received = self._inbox.get(timeout=left_s)
        if (now := time.monotonic()) >= self._ticked + tick_s:
            self._tick(now)
        if received and (received[0] is None or self._links.is_current(received[0])):
            self._take(received[1], received[0].machine if received[0] else "")
        if self._is_flushing and self._windows.has_all_answers:
            self._is_flushing = False
            self._decide(orders.Flushed())

    def _tick(self, now: float) -> None:
        # We were suspended, so no host is to blame for the silence.
        if now - self._ticked > _SUSPENDED_AFTER_S:
            self._suspended_s += now - self._ticked
            self._links.forgive_silence()
        self._ticked = now
        staging, console = self._spawner.staging, self._journal.console
        if now - self._pinged >= _PING_S:
            self._pinged = now
            self._links.ping()
            transfers = staging.status(console.is_live)
            if console.is_live:
                console.status(
                    transfers or live.line(self._policy.phase, self._cluster, self._journal.ledger)
                )
        tick = self._links.tick(is_patient=not self._policy.is_interrupted)
        try:
            tick.is_sending = staging.uploads.have_advanced()
        except LaunchError as error:
            self._decide(orders.Unable(str(error), error.exit_code))
        self._decide(tick)

    def _take(self, message: Message, host: str) -> None:
        """Routes a message's data, and then passes the message to the policy if it may bear on a decision."""
        output = self._outputs.get(message.task)
        if isinstance(message, Notice):
            self._journal.notice(message.text)
        elif isinstance(message, Event):
            self._journal.record(message)
        match message:
            case protocol.Output() if output:
                message.data = output.take(message, self._policy.is_muted(message.task))
                if not message.data:
                    return
            case protocol.Raised() if output:
                output.log(message.traceback.encode())
            case Exited() if output:
                output.finish()
            case protocol.Window():
                self._windows.ask(message, message.open and self._journal.ledger.recordings.room <= 0)
            case protocol.WindowReady():
                self._windows.answered(message)
            case protocol.KeyValue():
                self._store.take(message)
            case protocol.SaveSnapshot() | protocol.LoadSnapshot():
                self._journal.snapshots.take(message, self._links.sender(host))
                return
            case protocol.Identify() | protocol.Identified():
                self._links.send(*identities.route(message, host, self._cluster.hosts))
                return
            case protocol.InputTaken():
                self._stdin.taken()
            case _ if isinstance(message, Heard):
                self._spawner.staging.receive(host, message)
                if not isinstance(message, protocol.Reserved | protocol.Finish):
                    return
        self._decide(message, host)
        if isinstance(message, protocol.Exiting | protocol.Lingering | Exited):
            task = self._cluster.tasks.get(message.task)
            if task and task.plan.lead and task.has_finished:
                self._store.lead_has_ended()

    def _decide(self, message: Message, host: str = "") -> None:
        at = orders.Instant(time.monotonic() - self._suspended_s, time.time())
        try:
            self._carry_out(self._policy.handle(message, at, host))
        except LaunchError as error:  # The orders behind it are moot, since the attempt ends.
            self._decide(orders.Unable(str(error), error.exit_code))

    def _carry_out(self, given: list[orders.Order]) -> None:
        spawns = [order for order in given if isinstance(order, orders.Spawn)]
        for order in given:
            match order:
                case orders.Connect(host):
                    self._links.connect(host)
                case orders.Disconnect(host):
                    self._spawner.staging.uploads.call_off(host)
                    self._links.disconnect(host)
                case orders.Reserve(host, ports):
                    self._links.send(host, self._spawner.reservation(host, ports))
                case orders.Spawn() if order is spawns[0]:
                    self._spawn(spawns)
                case orders.Send(host, message):
                    if isinstance(message, protocol.Clear):
                        self._spawner.staging.uploads.call_off(host)
                    self._links.send(host, message)
                case orders.Publish(key, value):
                    self._store.take(protocol.KeyValue(key, value))
                case orders.Flush():
                    self._is_flushing = True
                    self._windows.close()
                case orders.Record(event):
                    self._journal.record(event)
                case orders.Say(text, is_warning):
                    (self._journal.console.warn if is_warning else self._journal.console.say)(text)

    def _spawn(self, spawns: list[orders.Spawn]) -> None:
        """Sends each host its tasks. If one host's order cannot be made, none is sent."""
        is_whole = self._policy.phase is not Phase.RUNNING
        if is_whole:
            self._finish_outputs()
            self._windows, self._store = WindowRelay(self._cluster, self._tell), KeyValueStore(self._tell)
            self._spawner.write_spec()
        for host, order in [(host, self._spawner.order(host, names)) for host, names in spawns]:
            self._spawner.staging.uploads.send_after(host, order)
            reply = self._links.sender(host)
            for process in order.processes:
                if earlier := self._outputs.get(process.task):
                    earlier.finish()
                task, logs = self._cluster.tasks[process.task].plan, self._journal.logs
                self._outputs[process.task] = TaskOutput(task, logs, self._journal.console, reply)
                if process.lead and order.stdin_fd is None:
                    self._stdin.connect(reply)

    def _tell(self, name: str, message: Message) -> None:
        if (task := self._cluster.tasks.get(name)) and task.is_alive:
            message.task = name
            self._links.send(task.host, message)
        elif task and task.plan.run == "caller" and isinstance(message, protocol.KeyValue):
            self._tell_caller(message)

    def _finish_outputs(self) -> None:
        for output in self._outputs.values():
            output.finish()
