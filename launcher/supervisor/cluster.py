"""The cluster as the policy sees it. This turns messages into states and faults; policy.py decides."""

import signal
from collections.abc import Callable, Iterable, Sequence

from launcher import plan
from launcher.backends import Backend
from launcher.plan import Task
from launcher.records import protocol
from launcher.records.events import ClusterKnown, Event, Exited, Message, Notice, Usage
from launcher.spec import Address, Spec
from launcher.spec.address import LOCALHOST
from launcher.supervisor import everywhere, orders
from launcher.supervisor.causes import blame
from launcher.supervisor.causes.blame import Fault
from launcher.supervisor.hosts import HostRecord, HostState, mismatch
from launcher.supervisor.tasks import State, TaskRecord

_UNKILLABLE_AFTER_S = 0.5
_EVICTION_IS_EXPLAINED_S = 1


class ClusterState:
    def __init__(
        self,
        spec: Spec,
        planned: Sequence[Task],
        backend: Backend,
        versions: dict[str, str | None],
        earlier_incarnations: int = 0,
        is_script_once: bool = False,
    ) -> None:
        """With `is_script_once`, only the lead runs the script, until the script looks at the cluster."""
        self.spec, self.backend, self._everywhere = spec, backend, planned
        self.planned = plan.with_script_once(planned) if is_script_once else planned
        self.versions, self.earlier_incarnations = versions, earlier_incarnations  # from before a resume
        names = [task.machine for task in planned if task.run != "attached"]
        if not any(task.run == "script" for task in planned):  # A program on this machine holds the cluster.
            names.append(LOCALHOST)
        self.hosts = {name: HostRecord(name) for name in names}
        self.tasks: dict[str, TaskRecord] = {}
        self.faults: list[Fault] = []
        self._incident = object()  # The losses that one message reveals cost one restart.
        self.now = self.time = 0.0  # as in Instant
        self.sent_files_at = float("-inf")  # No start times out while files are being sent.
        self._ticked_at = self._preparing_s = 0.0
        self.orders: list[orders.Order] = []

    def where(self, condition: Callable[[TaskRecord], object]) -> list[TaskRecord]:
        return [task for task in self.tasks.values() if condition(task)]

    @property
    def must_start_over(self) -> bool:
        """Whether the script runs on the lead alone, and has shown that it must run on every worker."""
        return not plan.is_script_once(self.planned) and any(
            task.plan.run == "steps" for task in self.tasks.values()
        )

    @property
    def start_clock(self) -> float:
        """The clock of `start_timeout`. It stands still while a host is prepared, as by pulling an image."""
        return self.now - self._preparing_s

    def hosts_in(self, *states: HostState) -> list[HostRecord]:
        return [host for host in self.hosts.values() if host.state in states]

    # Incoming messages.

    def observe(self, message: Message, host: str) -> None:
        self._incident = object()
        if host:
            self._from_host(self.hosts[host], message)
        else:
            self._from_launcher(message)
        task = self.tasks.get(message.task)
        if (
            task
            and task.state is not State.PENDING
            and getattr(message, "incarnation", task.incarnation) == task.incarnation
        ):
            self._from_task(task, message)

    def _from_launcher(self, message: Message) -> None:
        if isinstance(message, orders.Unable):
            self.faults.append(Fault(None, message.reason, message.time, message.exit_code))
        elif isinstance(message, orders.Tick):
            self.sent_files_at = self.now if message.is_sending else self.sent_files_at
            connecting = self.hosts_in(HostState.CONNECTING)
            if any(self.backend.is_preparing(host.name) for host in connecting):
                self._preparing_s += self.now - self._ticked_at
            self._ticked_at, timeout = self.now, self.spec.freeze_timeout
            for name, silent_s in message.silent_s.items():
                if silent_s > timeout and self.hosts[name].state is not HostState.CONNECTING:
                    self.lose(self.hosts[name], self.backend.explain_silence(name, timeout))
            for host in self.hosts.values():
                self._evict_if_warned(host)

    def _from_host(self, host: HostRecord, message: Message) -> None:
        match message, host.state:
            case protocol.Hello() as hello, HostState.CONNECTING:
                if problem := host.name != LOCALHOST and mismatch(hello, self.versions):
                    self.lose(host, problem)
                else:
                    host.hello, host.state = hello, HostState.RESERVING
                    self.orders.append(orders.Reserve(host.name, host.ports))
            case protocol.Reserved() as reserved, HostState.RESERVING:
                host.reserved, host.ports, host.state = reserved, dict(reserved.ports), HostState.READY
            case protocol.Refused() as refused, HostState.RESERVING:
                self.lose(host, refused.reason)
                host.refusal = blame.of_refusal(refused, host.name)
            case protocol.Refused() as refused, _:
                self.faults.append(blame.of_refusal(refused, host.name))
            case protocol.Addresses() as addresses, _:
                host.addresses = addresses
            case protocol.Clear(), HostState.CLEARING:
                host.state = HostState.READY
            case protocol.Finish(), HostState.FINISHING:
                host.state = HostState.FINISHED
            case protocol.Signalled(), _ if self.backend.evicts:
                host.warned_at = host.warned_at or self.now
                self._evict_if_warned(host)
            case protocol.Signalled(direct=True), _:
                host.is_signalled = self.backend.signals_every_process
            case Usage() as usage, _:
                for task in self.where(lambda task: task.name in usage.tasks):
                    task.peak_mb = max(task.peak_mb, usage.tasks[task.name][1])
            case orders.Closed() as closed, HostState.CONNECTING:
                self.lose(host, self.backend.explain_failure(host.name, closed.code, closed.stderr))
            case orders.Closed() as closed, _:
                self.lose(host, self.backend.explain_end(host.name, closed.stderr))

    def _evict_if_warned(self, host: HostRecord) -> None:
        """Turns a host's SIGTERM into faults. It waits a moment, since the reason may be heard later."""
        if host.warned_at is None or host.eviction or host.state is HostState.DOWN:
            return
        is_late = self.now - host.warned_at >= _EVICTION_IS_EXPLAINED_S
        host.eviction = self.backend.explain_eviction(host.name) or f"{host.name} was told to end" * is_late
        for task in self.where(lambda task: host.eviction and task.host == host.name and task.is_alive):
            task.is_evicted, reason = True, f"lost with its host: {host.eviction}"
            self.faults.append(
                Fault(task.name, reason, self.time, lost=True, is_eviction=True, incident=self._incident)
            )

    def _from_task(self, task: TaskRecord, message: Message) -> None:
        was = task.state
        task.update(message, self.now)
        fault = None
        match message:
            case protocol.Serving() if task.plan.is_server:
                self.probe(task)
            case protocol.KnowsCluster() if task.is_script and plan.is_script_once(self.planned):
                self.planned = self._everywhere
                self.record(ClusterKnown(message.reason))
                self.notice(everywhere.line(message.reason, is_news=True))
            case protocol.Lost() if was < State.FROZEN:
                fault = blame.of_freeze(message, task, self.backend.whereabouts(task.host))
            case protocol.Raised():
                fault = blame.of_exception(message)
            case Exited() if was < State.RAISED:
                fault = blame.of_exit(message, task, self.backend.out_of_memory)
        if fault and not task.is_evicted:
            self.faults.append(fault)

    # Actions, which queue orders.

    def connect(self, host: HostRecord) -> None:
        host.state, host.problem, host.refusal = HostState.CONNECTING, "", None
        host.called_at, host.warned_at, host.eviction = self.start_clock, None, ""
        self.orders.append(orders.Connect(host.name))

    def lose(self, host: HostRecord, why: str) -> None:
        if host.state in (HostState.DOWN, HostState.FINISHED):
            return
        host.state, host.problem = HostState.DOWN, why
        self.orders.append(orders.Disconnect(host.name))
        for task in self.where(lambda task: task.host == host.name and task.is_alive):
            task.advance(State.GONE)
            if not task.is_evicted:
                self.faults.append(
                    Fault(
                        task.name, f"lost with its host: {why}", self.time, lost=True, incident=self._incident
                    )
                )

    def drop_evicted_hosts(self) -> None:
        """Disconnects evicted hosts, which were kept to send their files in case the run ended."""
        for host in self.hosts.values():
            if host.warned_at is not None:
                self.lose(host, host.eviction or f"{host.name} was told to end")

    def ask(self, state: HostState, message: Message) -> None:
        """Sends the message to every host that is up. Each stays in `state` until it answers."""
        for host in self.hosts.values():
            if host.is_joining:
                self.lose(host, "it was no longer needed")
            elif host.state is HostState.READY:
                host.state = state
                self.orders.append(orders.Send(host.name, message))

    def enrol(self, tasks: Iterable[Task], incarnation: int, restarts: int) -> None:
        """Records the tasks of a new attempt, with the ports that their hosts hold for them."""
        self.tasks = {task.name: self.new_record(task, incarnation, restarts) for task in tasks}

    def new_record(self, task: Task, incarnation: int, restarts: int) -> TaskRecord:
        hellos = {host.name: host.hello for host in self.hosts_in(HostState.READY) if host.hello}
        host = self.hosts[next(iter(hellos)) if task.run == "attached" else task.machine]
        record = TaskRecord(task, host.name, incarnation, restarts)
        if task.address:
            port = host.ports.get(task.slot, task.address.port)
            record.address = Address(self.backend.peer_host(task, hellos), port)
        return record

    def spawn(self, tasks: Iterable[TaskRecord]) -> None:
        by_host: dict[str, list[str]] = {}
        attached = []
        for task in tasks:
            if task.plan.run == "attached":
                task.advance(State.STARTED)
                attached.append(task)
            elif task.plan.run == "caller":
                task.advance(State.SERVING)
            else:
                task.advance(State.SPAWNED)
                by_host.setdefault(task.host, []).append(task.name)
        self.orders += [orders.Spawn(host, names) for host, names in by_host.items()]
        for task in attached:
            self.probe(task)

    def probe(self, task: TaskRecord, once: bool = False) -> None:
        """Has the lead's host watch a server. It must reach them all anyway, and this machine may not."""
        host = next((each for each in self.tasks.values() if each.plan.lead), task).host
        if self.hosts[host].state is HostState.READY:
            attached, timeout = task.plan.run == "attached", self.spec.freeze_timeout
            probe = protocol.Probe(
                str(task.address), attached, timeout, task.incarnation, once, task=task.name
            )
            self.orders.append(orders.Send(host, probe))

    def go(self, task: TaskRecord) -> None:
        self.tell(task, protocol.Go())
        task.advance(State.RUNNING)

    def tell(self, task: TaskRecord, message: Message) -> None:
        if task.is_alive:
            message.task = task.name
            self.orders.append(orders.Send(task.host, message))

    def stop(self, task: TaskRecord, number: int, grace_s: float) -> None:
        """Send the signal, if any, and SIGKILL after the grace period."""
        if number:
            self.tell(task, protocol.Signal(number))
        task.kill_at = self.now + grace_s

    def abandon(self, task: TaskRecord, grace_s: float) -> None:
        """Stop a script after a fault. Only one that handles SIGTERM gets the time."""
        self.stop(task, signal.SIGTERM, grace_s)
        self.tell(task, protocol.Abandon())

    def kill_overdue(self, at_once: bool) -> None:
        for task in self.where(lambda task: task.is_alive and task.kill_at is not None):
            assert task.kill_at is not None
            if task.is_killed and self.now >= task.kill_at + _UNKILLABLE_AFTER_S:
                task.advance(State.GONE)  # Its host kills it when the attempt is cleared.
            elif not task.is_killed and (at_once or self.now >= task.kill_at):
                task.is_killed = True
                self.stop(task, signal.SIGKILL, 0)

    def inspect(self, is_urgent: bool = False) -> None:
        for host in self.hosts_in(HostState.READY):
            self.orders.append(orders.Send(host.name, protocol.Inspect(is_urgent)))

    def record(self, event: Event, time: float | None = None) -> None:
        event.time = time or self.time
        self.orders.append(orders.Record(event))

    def notice(self, text: str) -> None:
        """Shows the text, and keeps it for the report."""
        self.record(Notice(text))

    def say(self, text: str, is_warning: bool = True) -> None:
        self.orders.append(orders.Say(text, is_warning))
