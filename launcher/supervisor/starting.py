"""Bringing a cluster up: agents, ports, processes, readiness."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from launcher import __version__, plan, protocol, versions
from launcher.events import AttemptBegan, PhaseEnded, Planned
from launcher.plan import Task
from launcher.spec import Address, resolved
from launcher.spec.address import LOCALHOST
from launcher.supervisor import stalls
from launcher.supervisor.blame import Fault
from launcher.supervisor.links import Link
from launcher.supervisor.loop import Loop
from launcher.supervisor.output import TaskOutput
from launcher.supervisor.roster import Member
from launcher.supervisor.workplaces import Workplaces
from launcher.text import columns, listing, plural

_REMINDER_S = 15


class Starter:
    def __init__(self, loop: Loop, planned: Sequence[Task], attempt: int) -> None:
        self._loop, self._context, self._spec = loop, loop.context, loop.context.spec
        self._planned, self._attempt = planned, attempt
        self._deadline = time.monotonic() + self._spec.start_timeout
        self._stdin_fd: int | None = None
        self._workplaces = Workplaces(loop.context)

    def start(self) -> bool:
        """False if a fault or a signal came first."""
        began = time.monotonic()
        self._record_plan()
        self._connect()
        if not (self._greet() and self._reserve()):
            return False
        self._context.record(PhaseEnded("connect"))
        self._spawn()
        roster = self._loop.roster
        if not self._wait(lambda: all(member.started or not member.spawned for member in roster.values())):
            return False
        self._context.record(PhaseEnded("import"))
        if not self._wait(lambda: all(member.ready for member in roster.values())):
            return False
        self._context.record(PhaseEnded("servers"))
        count = plural(len(roster.where(lambda member: member.task.job)), "task")
        self._context.console.say(f"{count} ready in {time.monotonic() - began:.1f} s")
        for member in roster.where(lambda member: member.is_script):
            member.tell(protocol.Go())
        return True

    def _wait(self, done: Callable[[], bool]) -> bool:
        loop, context = self._loop, self._context

        def is_called_off() -> bool:
            return bool(loop.faults or context.signal or context.dismissed)

        def wait(seconds: float) -> bool:
            return loop.run_until(
                lambda: done() or is_called_off(), min(seconds, self._deadline - time.monotonic())
            )

        while not wait(_REMINDER_S) and time.monotonic() < self._deadline:
            late = [member.task.name for member in loop.roster.where(lambda member: not member.ready)]
            context.console.say(f"still waiting for {listing(late, 4)}")
        if not (done() or is_called_off()):
            missing = loop.roster.where(lambda member: not member.link.reserved)
            missing = missing or loop.roster.where(lambda member: not member.ready)
            loop.fail(stalls.never_ready(missing, self._spec.start_timeout))
        return not is_called_off()

    def _record_plan(self) -> None:
        tasks = [Planned(task.name, task.run, task.machine, task.lead) for task in self._planned]
        self._context.record(AttemptBegan(tasks, self._spec.data_parallel))

    def _connect(self) -> None:
        loop, context = self._loop, self._context
        machines = [task.machine for task in self._planned if task.run != "attached"] or [LOCALHOST]
        has_local_lead = any(task.lead and task.machine == LOCALHOST for task in self._planned)
        for machine in dict.fromkeys(machines):
            with contextlib.ExitStack() as stack:
                shared = []
                if machine == LOCALHOST and has_local_lead:
                    self._stdin_fd = os.dup(0)
                    shared.append(self._stdin_fd)
                    stack.callback(os.close, self._stdin_fd)
                loop.links[machine] = Link(
                    machine, context.backend.agent_command(machine), context.inbox, shared
                )
        for task in self._planned:
            link = loop.links[machines[0] if task.run == "attached" else task.machine]
            output = TaskOutput(task, context.log(task.name), context.console, link.send)
            loop.roster[task.name] = Member(task, link, output)

    def _greet(self) -> bool:
        """Waits for every host, so that all their problems are reported at once."""
        loop, context, links = self._loop, self._context, self._loop.links.values()
        loop.run_until(
            lambda: all(link.hello or link.closed for link in links) or context.signal or context.dismissed,
            self._deadline - time.monotonic(),
        )
        if context.signal or context.dismissed:
            return False
        if rows := [[link.machine, problem] for link in links if (problem := self._problem(link))]:
            reason = f"cannot use {plural(len(rows), 'host')}:\n{columns([['host', 'problem'], *rows])}"
            loop.fail(Fault(None, reason, time.time()))
        return not loop.faults

    def _problem(self, link: Link) -> str | None:
        if link.closed:
            return self._context.backend.explain_failure(link.machine, link.closed.code, link.closed.stderr)
        if not link.hello:
            return f"no answer within {self._spec.start_timeout:g} s"
        if link.machine == LOCALHOST:
            return None
        for package, theirs, ours in (
            ("tf-launch", link.hello.version, __version__),
            ("TensorFlow", link.hello.tensorflow, versions.tensorflow()),
        ):
            if theirs != ours:
                found = f"{package} {theirs}" if theirs else f"no {package}"
                return f"has {found}, and this machine has {ours}; install that, or set `python` in the spec"
        return None

    def _reserve(self) -> bool:
        loop = self._loop
        for machine, link in loop.links.items():
            here = [task for task in self._planned if task.machine == machine and task.run != "attached"]
            ports = {task.name: task.address.port for task in here if task.address}
            landmarks = {} if machine == LOCALHOST else self._workplaces.landmarks
            link.send(protocol.Reserve(ports, self._context.run_id, landmarks))
        if not self._wait(lambda: all(link.reserved for link in loop.links.values())):
            return False
        hosts = {machine: link.hello for machine, link in loop.links.items() if link.hello}
        for name, member in loop.roster.items():
            if (address := member.task.address) and member.link.reserved:
                port = member.link.reserved.ports.get(name, address.port)
                member.address = Address(self._context.backend.peer_host(member.task, hosts), port)
        return True

    def _check_pins(self, host: protocol.Hello, processes: list[protocol.Process]) -> None:
        wanted = sum(len(process.cpus) for process in processes)
        if not host.cpus:
            self._context.notice(f"`pin` does nothing on {host.hostname}: only Linux can pin a process")
        elif wanted > len(host.cpus):
            self._context.notice(
                f"`pin` needs {wanted} cores on {host.hostname}, which has {len(host.cpus)}: tasks share some"
            )

    def _spawn(self) -> None:
        loop, context, spec = self._loop, self._context, self._spec
        addresses = {name: member.address for name, member in loop.roster.items() if member.address}
        with contextlib.suppress(OSError):  # The event log reports a full disk.
            context.folder.write(
                "spec.yaml", resolved.to_yaml(spec, plan.cluster(self._planned, addresses, "evaluator"))
            )
        is_local = all(task.machine == LOCALHOST for task in self._planned)
        orders = {}
        for machine, link in loop.links.items():
            assert link.hello
            runs_script = any(task.machine == machine and task.run == "script" for task in self._planned)
            place = self._workplaces.prepare(link, runs_script)
            orders[link] = protocol.Start(
                plan.processes(
                    spec,
                    self._planned,
                    addresses,
                    machine,
                    link.hello,
                    context.request.arguments,
                    self._attempt,
                ),
                plan.cluster(self._planned, addresses),
                place.script,
                place.cwd,
                place.run_dir,
                context.request.trace,
                spec.freeze_timeout,
                closed=is_local and not spec.expose and all(each.is_loopback for each in addresses.values()),
                staged=place.staged,
                outlast_sigterm=spec.backend == "slurm",
                terminals=context.console.terminals(),
                stdin_fd=self._stdin_fd if machine == LOCALHOST else None,
                shared_seed=context.seed if spec.data_parallel else None,
                gradient_type=spec.gradient_type,
            )
            if spec.pin:
                self._check_pins(link.hello, orders[link].processes)
        for link, order in orders.items():
            link.send(order)
        for member in loop.roster.values():
            member.spawned = member.task.run != "attached"
            if not member.spawned:
                loop.probe(member)
            elif member.task.lead and member.task.machine != LOCALHOST:
                context.stdin.connect(member)
