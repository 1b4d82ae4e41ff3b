"""The one loop: it takes messages off the queue, keeps the roster current and collects faults."""

import contextlib
import queue
import time
from collections.abc import Callable

from launcher import files, protocol
from launcher.events import Event, Exited, Joining, Message, Notice, Steps, Usage
from launcher.supervisor import blame, live
from launcher.supervisor.blame import Fault
from launcher.supervisor.context import Context
from launcher.supervisor.links import Closed, Link
from launcher.supervisor.relays import Board, WindowRelay
from launcher.supervisor.roster import Member, Roster
from launcher.supervisor.stalls import StallWatch
from launcher.text import signal_name

_TICK_S = 0.5
_SUSPENDED_AFTER_S = 3


class Loop:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.links: dict[str, Link] = {}
        self.roster = Roster()
        self.faults: list[Fault] = []
        self.windows = WindowRelay(self.roster)
        self.board = Board()
        self.stalls = StallWatch(context.spec, self.roster, context.notice)
        self.phase = "starting"
        self.blaming = True  # until we end tasks ourselves
        self.signalled_hosts: set[str] = set()
        self._ticked = time.monotonic()

    def run_until(self, done: Callable[[], object], timeout: float = float("inf")) -> bool:
        deadline = time.monotonic() + timeout
        while not done():
            now = time.monotonic()
            if now >= deadline:
                return False
            if now >= self._ticked + _TICK_S:
                self._tick(now)
                continue
            with contextlib.suppress(queue.Empty):
                link, message = self.context.inbox.get(timeout=min(deadline, self._ticked + _TICK_S) - now)
                if link is None or link is self.links.get(link.machine):
                    self._handle(link, message)
        return True

    def fail(self, fault: Fault | None) -> None:
        if fault and (self.blaming or self._is_attached(fault.task)):
            self.faults.append(fault)

    def _is_attached(self, task: str | None) -> bool:
        return any(name == task and each.task.run == "attached" for name, each in self.roster.items())

    def probe(self, member: Member, once: bool = False) -> None:
        """From the lead's host, which has to reach every server anyway. Ours may be outside the network."""
        leads = self.roster.where(lambda each: each.task.lead) or [member]
        attached = member.task.run == "attached"
        leads[0].link.send(protocol.Probe(str(member.address), attached, once, task=member.task.name))

    def _handle(self, link: Link | None, message: Message) -> None:
        if isinstance(message, Notice):
            self.context.notice(message.text)
        elif isinstance(message, Event):
            self.context.record(message)
        if member := self.roster.get(message.task):
            self._from_task(member, message)
        elif link:
            self._from_agent(link, message)
        elif isinstance(message, protocol.Signal):
            self._pass_on(message.number)

    def _pass_on(self, number: int) -> None:
        if self.phase != "running":  # A script that has no handler yet would die of it.
            self.context.console.warn(f"{signal_name(number)} was not passed on: the job is not running")
            return
        for member in self.roster.where(lambda member: member.is_working):
            member.tell(protocol.Signal(number))

    def _from_agent(self, link: Link, message: Message) -> None:
        match message:
            case protocol.Hello():
                link.hello = message
            case protocol.Reserved():
                link.reserved = message
            case protocol.Finish():
                link.finished = message
            case protocol.File():
                self._keep(link, message)
            case protocol.InputTaken():
                self.context.stdin.taken()
            case protocol.Refused():
                self.fail(Fault(None, f"{link.machine}: {message.reason}", message.time))
            case protocol.Signalled():
                if message.direct and self.context.spec.backend == "slurm":
                    self.signalled_hosts.add(link.machine)
                self.context.signal = self.context.signal or message.number
            case Usage():
                for name, (_, resident_mb) in message.tasks.items():
                    self.roster[name].peak_mb = max(self.roster[name].peak_mb, resident_mb)
            case Closed():
                link.closed = message
                if link.hello and not link.finished:
                    last_line = "".join(message.stderr.strip().splitlines()[-1:])
                    self._lose_host(link, f"the agent on {link.machine} ended. {last_line}".strip())

    def _from_task(self, member: Member, message: Message) -> None:
        member.update(message)
        match message:
            case protocol.Output():
                if member.output.take(message):
                    self.stalls.saw_progress()
            case Steps() | Joining():
                self.stalls.saw_progress()
            case protocol.Serving() if not member.is_script:
                self.probe(member)
            case protocol.Window():
                self.windows.ask(
                    message, lead_alone=message.open and self.context.ledger.recordings.room <= 0
                )
            case protocol.Post():
                self.board.take(member, message)
            case protocol.WindowReady():
                self.windows.answered(message)
            case protocol.Refused():
                self.fail(Fault(message.task, f"cannot start: {message.reason}", message.time))
            case protocol.Lost():
                memory = f" (peak memory {member.peak_mb:,.0f} MB)" if member.peak_mb else ""
                self.fail(Fault(message.task, message.reason + memory, message.time, lost=True))
            case protocol.Raised():
                member.output.log.write(message.traceback.encode())
                self.fail(blame.of_exception(message))
            case Exited():
                member.output.finish()
                if not member.raised:
                    self.fail(blame.of_exit(message, member.is_script, member.output.last_lines(30)))

    def _keep(self, link: Link, piece: protocol.File) -> None:
        folder = self.context.folder.files_from(link.machine)
        try:
            if not folder.exists():
                self.context.console.say(f"the files that the job wrote on {link.machine} are in {folder}")
            files.write_piece(folder, piece)
        except OSError as error:
            if not link.lost_files and link.reserved:
                self.context.notice(f"the job's files stay in {link.machine}:{link.reserved.stage}: {error}")
            link.lost_files = True

    def _lose_host(self, link: Link, why: str) -> None:
        there = self.roster.where(lambda member: member.link is link and member.task.run != "attached")
        if running := [member for member in there if not member.exit]:
            self.fail(Fault(running[0].task.name, f"lost with its host: {why}", time.time(), lost=True))

    def _tick(self, now: float) -> None:
        was_suspended = now - self._ticked > _SUSPENDED_AFTER_S
        self._ticked = now
        timeout = self.context.spec.freeze_timeout
        for link in self.links.values():
            link.send(protocol.Ping())
            if was_suspended:  # Then the silence was ours.
                link.heard = now
            if link.hello and link.is_up and now - link.heard > timeout + _TICK_S:
                link.cut_off = True
                self._lose_host(link, f"{link.machine} has not answered for {timeout:g} s")
        if self.phase == "running" and self.context.request.script and not self.faults:
            self.fail(self.stalls.check())
        if self.context.console.is_live:
            self.context.console.status(live.line(self.phase, self.roster, self.context.ledger))
