"""One life of the cluster: start it, watch it, stop it, and say how it ended."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from launcher import protocol
from launcher.errors import LaunchError
from launcher.events import Failure, PhaseEnded
from launcher.plan import Task
from launcher.supervisor import blame, diagnoses
from launcher.supervisor.blame import Fault
from launcher.supervisor.context import Context
from launcher.supervisor.links import Link
from launcher.supervisor.loop import Loop
from launcher.supervisor.roster import Member, Roster
from launcher.supervisor.starting import Starter
from launcher.text import listing, signal_name

_SETTLE_S = 0.3  # for other failures to arrive, so that the first is known
_SETTLE_CONSEQUENCE_S = 2
_SHORT_GRACE_S = 3
_AFTER_FAULT_S = 1.5
_AGENTS_FINISH_S = 3


@dataclass(frozen=True)
class Outcome:
    exit_code: int = 0
    failure: Failure | None = None
    restart: bool = False


class Attempt:
    def __init__(self, context: Context, planned: Sequence[Task], number: int) -> None:
        self._context, self._planned, self._number = context, planned, number
        self._loop = Loop(context)
        self._roster = self._loop.roster
        self._fault: Fault | None = None
        self._has_run = False

    def run(self, on_ready: Callable[[Roster], None]) -> Outcome:
        loop, context = self._loop, self._context
        try:
            if Starter(loop, self._planned, self._number).start():
                loop.phase, self._has_run = "running", True
                loop.stalls.saw_progress()
                on_ready(self._roster)
                loop.run_until(lambda: loop.faults or context.signal or self._is_over())
                context.record(PhaseEnded("job"))
            self._stop()
        except LaunchError as error:
            self._fault = Fault(None, str(error), time.time(), error.exit_code)
        finally:
            self._hang_up()
        context.record(PhaseEnded("stop"))
        return self._outcome(self._fault) if self._fault else Outcome()

    def _is_over(self) -> bool:
        if not self._context.request.script:
            return self._context.dismissed
        return not any(
            each.task.waited and each.is_alive and not each.lingering for each in self._roster.values()
        )

    def _stop(self) -> None:
        loop, context = self._loop, self._context
        has_run, loop.phase = self._has_run, "stopping"
        if loop.faults:
            self._find_cause()
        elif has_run and not context.signal:
            self._wait_for(self._working(), _SHORT_GRACE_S, or_signal=True)
            # The job is done, so the errors that its leaving sets off mean nothing.
            loop.faults[:] = [fault for fault in loop.faults if not (fault.consequence or fault.lost)]
            self._fault = blame.cause(loop.faults) if loop.faults else None
        loop.blaming = False
        if context.signal and has_run:
            self._pass_signal_on(context.signal)
            if context.spec.backend == "attach":
                self._find_lost_server()
        elif self._fault and has_run:
            self._stop_after(self._fault)
        elif has_run:
            self._warn_of_unfinished()
            self._end(self._working(), signal.SIGTERM, min(_SHORT_GRACE_S, context.spec.grace_period))
        if not (self._fault and self._fault.lost):
            loop.windows.close()
            loop.run_until(lambda: loop.windows.is_settled or context.hurry, _SHORT_GRACE_S)
        self._stop_the_rest(has_run)

    def _warn_of_unfinished(self) -> None:
        jobs = self._context.spec.cluster
        tasks = [member.task for member in self._working()]
        if names := [task.name for task in tasks if task.job != "ps" and jobs[task.job].wait is None]:
            self._context.notice(
                f"warning: the job has ended, so {listing(names, 4)} will be stopped unfinished. "
                "To let a job finish, give it `wait: true` in the spec."
            )

    def _find_cause(self) -> None:
        loop = self._loop
        for member in self._roster.values():
            member.output.muted = member.task.name != blame.cause(loop.faults).task
        loop.run_until(lambda: self._context.signal, _SETTLE_S)
        loop.run_until(
            lambda: self._context.signal or not blame.cause(loop.faults).consequence, _SETTLE_CONSEQUENCE_S
        )
        # Slurm signals every process at once, and a task may be heard dying before the signal is.
        self._fault = None if self._context.signal else blame.cause(loop.faults)
        for member in self._roster.values():
            member.output.muted = bool(self._fault and member.task.name != self._fault.task)

    def _pass_signal_on(self, number: int) -> None:
        grace_s, working = self._context.spec.grace_period, self._working()
        self._context.console.warn(
            f"{signal_name(number)}: scripts have {grace_s:g} s to finish. Press Ctrl-C to end them at once."
        )
        if self._context.spec.backend == "slurm":  # Its own signal may be on its way, and one is enough.
            self._wait_for(working, _SETTLE_S)
        for member in working:
            if member.task.machine not in self._loop.signalled_hosts:
                member.tell(protocol.Signal(number))
        self._end(working, 0, grace_s)

    def _find_lost_server(self) -> None:
        """Compose stops us as soon as any container dies, sooner than a probe can tell that one has."""
        loop = self._loop
        for member in self._roster.where(lambda each: each.task.run == "attached"):
            loop.probe(member, once=True)

        def lost() -> list[Fault]:
            return [each for each in loop.faults if each.lost and not self._roster[each.task or ""].is_script]

        loop.run_until(lambda: lost() or self._context.hurry, _SETTLE_CONSEQUENCE_S)
        self._fault = blame.cause(lost()) if lost() else None

    def _stop_after(self, fault: Fault) -> None:
        working = self._working()
        raisers = [member for member in working if member.task.name == fault.task and member.raised]
        others = [member for member in working if member not in raisers]
        self._end(others, signal.SIGTERM, _AFTER_FAULT_S)
        # The script that raised is on its way out, through its own exit handlers.
        is_stuck = others or fault.consequence
        self._end(raisers, 0, _AFTER_FAULT_S if is_stuck else self._context.spec.grace_period)

    def _stop_the_rest(self, has_run: bool) -> None:
        """Servers go last, so that scripts can checkpoint through them."""
        alive = self._roster.where(lambda member: member.is_alive and member.started)
        for member in alive:
            member.output.muted |= not member.is_script
            gently = has_run and member.is_script and not member.frozen
            order = protocol.Signal(signal.SIGTERM if gently else signal.SIGKILL)
            member.tell(protocol.Go() if member.lingering else order)
        self._end(alive, 0, 0.5 if self._fault else _SHORT_GRACE_S)

    def _working(self) -> list[Member]:
        return self._roster.where(lambda member: member.is_working)

    def _end(self, members: list[Member], number: int, grace_s: float) -> None:
        for member in members if number else ():
            member.tell(protocol.Signal(number))
        if not self._wait_for(members, grace_s):
            for member in members:
                member.tell(protocol.Signal(signal.SIGKILL))
            self._loop.run_until(lambda: not any(member.is_alive for member in members), 0.5)

    def _wait_for(self, members: list[Member], timeout: float, or_signal: bool = False) -> bool:
        context, was_working = self._context, [member.is_working for member in members]

        def are_done() -> bool:
            pairs = zip(members, was_working, strict=True)
            return not any(member.is_working if worked else member.is_alive for member, worked in pairs)

        self._loop.run_until(lambda: are_done() or context.hurry or (or_signal and context.signal), timeout)
        return are_done()

    def _hang_up(self) -> None:
        loop = self._loop
        loop.blaming = False
        links = [link for link in loop.links.values() if link.hello]
        goes_on = self._fault and self._may_restart(self._fault) and not self._context.signal
        for link in links:
            link.send(protocol.Finish(with_files=not goes_on))
        began = time.monotonic()

        def is_done(link: Link) -> bool:  # Files take as long as they take, while the host keeps talking.
            return (
                bool(link.finished)
                or not link.is_up
                or time.monotonic() - max(began, link.heard) > _AGENTS_FINISH_S
            )

        loop.run_until(lambda: all(map(is_done, links)))
        for link in links:
            if link.finished and link.finished.with_files and not link.lost_files:
                link.send(protocol.Discard())
            link.cut_off |= not link.finished
        for member in self._roster.values():
            member.output.finish()
        for link in loop.links.values():
            link.hang_up()
        deadline = time.monotonic() + _AGENTS_FINISH_S
        for link in loop.links.values():
            link.reap(deadline)

    def _may_restart(self, fault: Fault) -> bool:
        # After a loss, a host may need a while to come back or to free its ports.
        is_passing = fault.lost or (self._number > 0 and not self._has_run and not fault.is_scripts_own)
        return (
            is_passing and self._number < self._context.spec.restarts and bool(self._context.request.script)
        )

    def _outcome(self, fault: Fault) -> Outcome:
        member = self._roster.get(fault.task or "")
        last_lines = member.output.last_lines() if member else ""
        is_plain_exit = not fault.lost and fault.reason.startswith("exited with code")
        details = fault.traceback or ("" if is_plain_exit and member and member.task.lead else last_lines)
        evidence = "\n".join([fault.reason, fault.traceback or last_lines])
        advice = fault.diagnosis or diagnoses.diagnose(
            evidence, self._planned, self._roster.server_addresses()
        )
        left = self._roster.where(
            lambda each: each.exit and not each.exit.code and each.exit.time < fault.time
        )
        if fault.consequence and left and not advice:
            advice = f"{left[0].task.name} had already exited, while this task still needed it."
        return Outcome(
            fault.exit_code, Failure(fault.task, fault.reason, details, advice), self._may_restart(fault)
        )
