"""The whole policy: when to start, replace, restart and stop.

It takes a message and the time, and returns orders. It has no clock, thread, process or file.
`_methods` lists, for each phase, the method that begins it and the one that says which phase is next.

    CONNECTING ─► IMPORTING ─► STARTING ─► RUNNING ─► DRAINING ─► STOPPING_SCRIPTS ─► FLUSHING
        ▲              │           │        ▼   ▲ replaced               ▲                ▼
        │              └───────────┴─────► BLAMING ──────────────────────┘         STOPPING_THE_REST
        │                                                                                 ▼
    BACKING_OFF ◄─────────────────────────────── restart ──────────────────────────── CLEARING ─► FINISHING

A script that must start over on every worker goes straight to STOPPING_THE_REST, and from CLEARING to
CONNECTING in the same attempt.
"""

import enum
import signal
from collections.abc import Callable

from launcher import plan
from launcher.records import protocol
from launcher.records.events import (
    AttemptBegan,
    AttemptEnded,
    Message,
    PhaseEnded,
    Shrunk,
    StartedOver,
    Steps,
)
from launcher.supervisor import orders
from launcher.supervisor.causes import blame, explaining, joining
from launcher.supervisor.causes.blame import Fault
from launcher.supervisor.cluster import ClusterState
from launcher.supervisor.hosts import HostState
from launcher.supervisor.recovery import BackOff, Replacements, Restarts
from launcher.supervisor.tasks import State
from launcher.supervisor.watchdog import Watchdog
from launcher.text import listing, plural, signal_name

_REMINDER_S = 15
_REJOIN_S = 20  # that a restart waits for a host which it can do without
_MORE_FAULTS_S = 0.3  # for other failures to arrive, so that the first is known
_CAUSE_AFTER_CONSEQUENCE_S = 2.3
_SHORT_GRACE_S = 3
_AFTER_FAULT_S = 1.5
_LAST_PROBE_S = 2


class Phase(enum.IntEnum):
    CONNECTING = enum.auto()
    IMPORTING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    BLAMING = enum.auto()
    DRAINING = enum.auto()
    INTERRUPTED = enum.auto()
    STOPPING_SCRIPTS = enum.auto()
    FLUSHING = enum.auto()
    STOPPING_THE_REST = enum.auto()
    CLEARING = enum.auto()
    BACKING_OFF = enum.auto()
    FINISHING = enum.auto()
    ENDED = enum.auto()


_After = Callable[[], Phase | None]


class Policy:
    def __init__(self, cluster: ClusterState, keeps_hosts: bool = False) -> None:
        """With `keeps_hosts`, the hosts stay up at the end, for another policy to take over."""
        self.cluster, self._spec, self._keeps_hosts = cluster, cluster.spec, keeps_hosts
        self.phase = Phase.BACKING_OFF  # with no pause, before the first attempt
        self._after: _After = self._after_backing_off
        self.outcome = orders.Outcome()
        self._has_script = any(task.run == "script" for task in cluster.planned)
        self._since = self._pause_s = 0.0
        self._restarts = Restarts(self._spec.restarts)
        self._back_off = BackOff()
        self._signal: int | None = None
        self._at_once = self._is_released = self._starts_over = False
        self._tick = orders.Tick()
        self._reset_attempt()

    def _reset_attempt(self) -> None:
        self._began = self._reminded = self.cluster.now
        self._start_deadline = self.cluster.start_clock + self._spec.start_timeout
        self._running_since: float | None = None
        self._cause: Fault | None = None
        self._is_flushed = False
        self._watchdog = Watchdog(self.cluster)
        self._replacements = Replacements(self.cluster, self._restarts)

    def handle(self, message: Message, at: orders.Instant, host: str = "") -> list[orders.Order]:
        """Takes one message, and returns what is to be done. `host` is its sender, if a host sent it."""
        cluster = self.cluster
        cluster.now, cluster.time = at
        cluster.observe(message, host)
        self._watchdog.observe(message)
        self._replacements.observe(message)
        self._hear(message)
        if not isinstance(message, protocol.Output | Steps):  # They come in floods, and decide nothing.
            cluster.kill_overdue(self._at_once)
            while phase := self._after():
                self.phase, self._since = phase, at.now
                begin, self._after = self._methods(phase)
                if begin:
                    begin()
        given, cluster.orders = cluster.orders, []
        return given

    def _methods(self, phase: Phase) -> tuple[Callable[[], None] | None, _After]:
        """What to do on entering a phase, and what then returns the next phase, or None to stay."""
        match phase:
            case Phase.CONNECTING:
                return self._begin_connecting, self._after_connecting
            case Phase.IMPORTING:
                return self._begin_importing, self._after_importing
            case Phase.STARTING:
                return self._begin_starting, self._after_starting
            case Phase.RUNNING:
                return None, self._after_running
            case Phase.BLAMING:
                return self._begin_blaming, self._after_blaming
            case Phase.DRAINING:
                return None, self._after_draining
            case Phase.INTERRUPTED:
                return self._begin_interrupted, self._after_interrupted
            case Phase.STOPPING_SCRIPTS:
                return self._begin_stopping_scripts, self._after_stopping_scripts
            case Phase.FLUSHING:
                return self._begin_flushing, self._after_flushing
            case Phase.STOPPING_THE_REST:
                return self._begin_stopping_the_rest, self._after_stopping_the_rest
            case Phase.CLEARING:
                return self._begin_clearing, self._after_clearing
            case Phase.BACKING_OFF:
                return self._begin_backing_off, self._after_backing_off
            case Phase.FINISHING:
                return self._begin_finishing, self._after_finishing
            case Phase.ENDED:
                return self._begin_ended, lambda: None

    def is_muted(self, name: str) -> bool:
        """Whether a task's output stays off the terminal, as do the errors that another's fault sets off."""
        cause, task = self._cause, self.cluster.tasks.get(name)
        if self.phase is Phase.BLAMING and not self._can_replace():
            cause = blame.cause(self.cluster.faults)
        is_stopped_server = self.phase >= Phase.STOPPING_THE_REST and task and not task.is_script
        return bool(is_stopped_server or (cause and cause.task != name))

    def _hear(self, message: Message) -> None:
        match message:
            case orders.Interrupt():
                self._signal, self._at_once = self._signal or message.number, self._at_once or message.at_once
                self._give_up_files(message)
            case protocol.Signalled() if not self.cluster.backend.evicts:
                self._signal = self._signal or message.number
            case protocol.Signal() if self.phase is Phase.RUNNING:
                for task in self.cluster.where(lambda task: task.state is State.RUNNING):
                    self.cluster.tell(task, protocol.Signal(message.number))
            case protocol.Signal():  # A script that has no handler yet would die of it.
                self.cluster.say(f"{signal_name(message.number)} was not passed on: the job is not running")
            case protocol.KnowsCluster() if (
                self.phase is Phase.STOPPING_SCRIPTS and self._watchdog.has_stepped
            ):
                # It may be asking who writes the last checkpoint.
                self.cluster.tell(self.cluster.tasks[message.task], message)
            case orders.Release():
                self._is_released = True
            case orders.Flushed():
                self._is_flushed = True
            case orders.Tick():
                self._tick = message

    @property
    def is_interrupted(self) -> bool:
        return bool(self._signal)

    @property
    def _elapsed_s(self) -> float:
        return self.cluster.now - self._since

    @property
    def _has_run(self) -> bool:
        return self._running_since is not None

    # Starting.

    def _after_backing_off(self) -> Phase | None:
        if self._signal or self._is_released:
            return Phase.FINISHING
        return Phase.CONNECTING if self._elapsed_s >= self._pause_s else None

    def _begin_connecting(self) -> None:
        cluster = self.cluster
        self._reset_attempt()
        cluster.tasks, cluster.faults = {}, []
        tasks = plan.summary(cluster.planned)
        cluster.record(
            StartedOver(tasks) if self._starts_over else AttemptBegan(tasks, self._spec.data_parallel)
        )
        self._starts_over = False
        cluster.drop_evicted_hosts()
        for host in cluster.hosts_in(HostState.DOWN):
            host.ports = plan.ports(cluster.planned, host.name)
            cluster.connect(host)

    def _after_connecting(self) -> Phase | None:
        """Waits for every host, so that all their problems are reported at once."""
        cluster = self.cluster
        if self._signal or self._is_released or cluster.faults:
            self._cause = None if self._signal or not cluster.faults else blame.cause(cluster.faults)
            return Phase.CLEARING
        cluster.drop_evicted_hosts()
        absent = [host for host in cluster.hosts.values() if host.state is not HostState.READY]
        rest = plan.without_hosts(self._spec, cluster.planned, {host.name for host in absent})
        may_go_on = rest is not None and (self._restarts.used or cluster.earlier_incarnations or not absent)
        patience_s = min(self._spec.start_timeout, _REJOIN_S if may_go_on else float("inf"))
        is_patient = cluster.start_clock < self._start_deadline
        is_patient &= not (may_go_on and self._elapsed_s >= _REJOIN_S)
        if (late := [host for host in absent if host.is_joining]) and is_patient:
            self._remind([host.name for host in late])
            return None
        for host in late:
            cluster.lose(host, f"no answer within {patience_s:g} s")
        if rest is None or not may_go_on:
            self._cause = explaining.of_hosts(absent, cluster.time)
            return Phase.CLEARING
        if absent:
            cluster.record(Shrunk(plan.summary(rest), {host.name: host.problem for host in absent}))
            count = plural(sum(bool(task.job) for task in rest), "task")
            why = "; ".join(f"{host.name}: {host.problem}" for host in absent)
            cluster.say(f"going on with {count}, numbered anew, without {why}")
        cluster.enrol(rest, self._restarts.incarnation, self._restarts.used)
        return Phase.IMPORTING

    def _begin_importing(self) -> None:
        self.cluster.record(PhaseEnded("connect"))
        self.cluster.spawn(self.cluster.tasks.values())

    def _after_importing(self) -> Phase | None:
        return self._once_all_are(State.STARTED, Phase.STARTING)

    def _begin_starting(self) -> None:
        self.cluster.record(PhaseEnded("import"))

    def _after_starting(self) -> Phase | None:
        cluster = self.cluster
        if (phase := self._once_all_are(State.READY, Phase.RUNNING)) is Phase.RUNNING:
            self._running_since = cluster.now
            self._watchdog.saw_progress()
            cluster.record(PhaseEnded("servers"))
            self._replacements.publish_roster()
            count = plural(len(cluster.where(lambda task: task.plan.job)), "task")
            if not self._keeps_hosts:
                cluster.say(f"{count} ready in {cluster.now - self._began:.1f} s", is_warning=False)
            for task in cluster.where(lambda task: task.state is State.READY):
                cluster.go(task)
        return phase

    def _once_all_are(self, state: State, phase: Phase) -> Phase | None:
        cluster = self.cluster
        if cluster.faults:
            return Phase.BLAMING
        if self._signal or self._is_released or cluster.must_start_over:
            self._starts_over = cluster.must_start_over
            return Phase.STOPPING_THE_REST
        if all(task.state >= state for task in cluster.tasks.values()):
            return phase
        late = cluster.where(lambda task: task.state < State.READY)
        is_sending = cluster.now < cluster.sent_files_at + self._spec.start_timeout
        if cluster.start_clock >= self._start_deadline and not is_sending:
            cluster.faults.append(joining.never_ready(late, self._spec.start_timeout, cluster.time))
            return Phase.BLAMING
        self._remind([task.name for task in late])
        return None

    def _remind(self, late: list[str]) -> None:
        if self.cluster.now - max(self._reminded, self.cluster.sent_files_at) >= _REMINDER_S:
            self._reminded = self.cluster.now
            self.cluster.say(f"still waiting for {listing(late, 4)}", is_warning=False)

    # Running.

    def _after_running(self) -> Phase | None:
        cluster = self.cluster
        self._replacements.forget_needless_losses()
        if not (cluster.faults or self._signal):
            self._replacements.advance()
            if self._has_script:
                self._watchdog.check(may_hang=not self._replacements.holds_up_the_job)
        if cluster.faults:
            return Phase.BLAMING
        if cluster.must_start_over and not self._signal:
            self._starts_over = True
            return Phase.STOPPING_THE_REST
        if self._signal or self._is_over():
            cluster.record(PhaseEnded("job"))
            return Phase.INTERRUPTED if self._signal else Phase.DRAINING
        return None

    def _is_over(self) -> bool:
        if not self._has_script:
            return self._is_released
        return all(
            task.state in (State.LINGERING, State.GONE) and task.name not in self._replacements.awaited
            for task in self.cluster.where(lambda task: task.plan.waited)
        )

    def _begin_blaming(self) -> None:
        self._failed_at = self.cluster.time
        if any(map(explaining.is_mismatch, self.cluster.faults)):
            self.cluster.inspect(is_urgent=True)

    def _after_blaming(self) -> Phase | None:
        cluster = self.cluster
        faults = cluster.faults + self._replacements.suspects(cluster.faults)
        cause = blame.cause(faults)
        # Slurm signals every process at once, and a task may be heard dying before the signal is.
        if not self._signal:
            is_plain = self._can_replace() and self._replacements.are_all_steps(cluster.faults)
            if not is_plain and self._elapsed_s < (
                _CAUSE_AFTER_CONSEQUENCE_S if cause.consequence else _MORE_FAULTS_S
            ):
                return None
            if cause.consequence and self._tick.is_in_doubt:
                return None
            if self._can_replace():
                self._replacements.begin()
                return Phase.RUNNING
            self._cause = cause
            if cause not in cluster.faults:  # The cause is an earlier loss, whose replacement did not help.
                self._restarts.refund()
        if self._has_run:
            cluster.record(PhaseEnded("job"), self._failed_at)
        return Phase.INTERRUPTED if self._signal and self._has_run else Phase.STOPPING_SCRIPTS

    def _can_replace(self) -> bool:
        return self._has_run and self._replacements.can_mend()

    # Stopping. From here on we end tasks ourselves, so their faults mean nothing.

    def _after_draining(self) -> Phase | None:
        cluster = self.cluster
        is_waiting = cluster.where(lambda task: task.is_working) and self._elapsed_s < _SHORT_GRACE_S
        if is_waiting and not self._signal:
            return None
        # The job is done, so the errors that its leaving sets off mean nothing.
        if faults := [fault for fault in cluster.faults if not (fault.consequence or fault.lost)]:
            self._cause = blame.cause(faults)
        return Phase.INTERRUPTED if self._signal else Phase.STOPPING_SCRIPTS

    def _begin_interrupted(self) -> None:
        assert self._signal
        self.cluster.say(
            f"{signal_name(self._signal)}: scripts have {self._spec.grace_period:g} s to finish. "
            "Press Ctrl-C to end them at once."
        )

    def _after_interrupted(self) -> Phase | None:
        """Waits a moment if a scheduler's own signal may be on its way, so that scripts get only one."""
        is_waiting = self.cluster.backend.signals_every_process and self._elapsed_s < _MORE_FAULTS_S
        return None if is_waiting and not self._at_once else Phase.STOPPING_SCRIPTS

    def _begin_stopping_scripts(self) -> None:
        cluster, cause, grace_s = self.cluster, self._cause, self._spec.grace_period
        working = cluster.where(lambda task: task.is_working)
        for task in working:
            if self._signal:
                cluster.stop(task, 0 if cluster.hosts[task.host].is_signalled else self._signal, grace_s)
            elif not cause:
                cluster.stop(task, signal.SIGTERM, min(_SHORT_GRACE_S, grace_s))
            elif task.name == cause.task and task.raised:  # It is on its way out, through its exit handlers.
                is_stuck = len(working) > 1 or cause.consequence
                cluster.stop(task, 0, 2 * _AFTER_FAULT_S if is_stuck else grace_s)
            else:
                cluster.abandon(task, grace_s if cause.is_eviction else _AFTER_FAULT_S)
        if not (self._signal or cause) and (warning := explaining.unfinished(self._spec, working)):
            cluster.notice(warning)

    def _after_stopping_scripts(self) -> Phase | None:
        if self.cluster.where(lambda task: task.is_working and task.kill_at is not None):
            self._replacements.do_with_the_rest()
            return None
        return Phase.STOPPING_THE_REST if self._cause and self._cause.lost else Phase.FLUSHING

    def _begin_flushing(self) -> None:
        cluster = self.cluster
        cluster.orders.append(orders.Flush())
        # Compose stops us as soon as any container dies, sooner than a probe can tell that one has.
        for task in cluster.where(lambda task: task.plan.run == "attached" and self._signal):
            cluster.probe(task, once=True)

    def _after_flushing(self) -> Phase | None:
        cluster, is_probing = self.cluster, False
        if self._signal and (attached := cluster.where(lambda task: task.plan.run == "attached")):
            names = {task.name for task in attached}
            lost = [fault for fault in cluster.faults if fault.lost and fault.task in names]
            self._cause = blame.cause(lost) if lost else None
            is_probing = not lost and self._elapsed_s < _LAST_PROBE_S
        is_waiting = is_probing or (not self._is_flushed and self._elapsed_s < _SHORT_GRACE_S)
        return None if is_waiting and not self._at_once else Phase.STOPPING_THE_REST

    def _begin_stopping_the_rest(self) -> None:
        cluster, grace_s = self.cluster, 0.5 if self._cause else _SHORT_GRACE_S
        for task in cluster.where(lambda task: task.is_alive and task.state > State.SPAWNED):
            if task.state is State.LINGERING:
                cluster.go(task)
                cluster.stop(task, 0, grace_s)
            else:
                is_gentle = task.is_script and task.state is State.SERVING
                cluster.stop(task, signal.SIGTERM if is_gentle else signal.SIGKILL, grace_s)

    def _after_stopping_the_rest(self) -> Phase | None:
        return None if self.cluster.where(lambda task: task.is_alive and task.kill_at) else Phase.CLEARING

    def _begin_clearing(self) -> None:
        self.cluster.ask(HostState.CLEARING, protocol.Clear())

    def _after_clearing(self) -> Phase | None:
        cluster, cause = self.cluster, self._cause
        if not self._have_hosts_answered(HostState.CLEARING):
            return None
        failure = explaining.failure(cause, cluster, self._replacements.recent()) if cause else None
        for task in cluster.tasks.values():
            task.advance(State.GONE)
        if self._starts_over and not self._signal:
            return Phase.CONNECTING
        cluster.record(PhaseEnded("stop"))
        cluster.record(AttemptEnded(failure))
        self.outcome = orders.Outcome(cause.exit_code if cause else 0, failure)
        if self._keeps_hosts:
            return Phase.ENDED
        return Phase.BACKING_OFF if cause and self._may_restart(cause) else Phase.FINISHING

    def _may_restart(self, cause: Fault) -> bool:
        # After a loss, a host may need a while to come back or to free its ports.
        is_passing = self._restarts.used > 0 and not self._has_run and not cause.is_scripts_own
        is_allowed = self._restarts.left > 0 and self._has_script and not self._signal
        return is_allowed and (cause.lost or cause.is_hang or is_passing)

    def _begin_backing_off(self) -> None:
        failure = self.outcome.failure
        assert failure
        ran_s = self.cluster.now - self._running_since if self._running_since is not None else 0
        self._pause_s = self._back_off.next_pause_s(ran_s, self._watchdog.has_stepped)
        self._restarts.spend()
        self.cluster.say(
            f"{failure.task or 'the cluster'}: {failure.reason}. Restart {self._restarts.used} of "
            f"{self._spec.restarts}{f' in {self._pause_s:g} s' if self._pause_s else ''}."
            # The lead of a script that runs once says where its training goes on.
            + " The script starts again from its first line."
            * (not plan.is_script_once(self.cluster.planned))
        )

    def _begin_finishing(self) -> None:
        self.cluster.ask(HostState.FINISHING, protocol.Finish())

    def _give_up_files(self, interrupt: orders.Interrupt) -> None:
        """A signal ends a long transfer, if the files can be fetched later or the user insists."""
        cluster = self.cluster
        if self.phase is Phase.FINISHING and self._elapsed_s > _SHORT_GRACE_S:
            if cluster.backend.has_lasting_hosts or interrupt.at_once:
                for host in cluster.hosts_in(HostState.FINISHING):
                    cluster.lose(host, "the transfer was interrupted")
            else:
                cluster.say("the job's files are still coming back. Ctrl-C again gives them up for good.")

    def _after_finishing(self) -> Phase | None:
        return Phase.ENDED if self._have_hosts_answered(HostState.FINISHING) else None

    def _have_hosts_answered(self, state: HostState) -> bool:
        """Gives up on silent hosts. One that keeps talking may take any time, as to send its files."""
        backend = self.cluster.backend
        for host in self.cluster.hosts_in(state):
            if min(self._elapsed_s, self._tick.silent_s.get(host.name, 0)) > backend.answers_within_s:
                self.cluster.lose(host, backend.explain_silence(host.name, backend.answers_within_s))
        return not self.cluster.hosts_in(state)

    def _begin_ended(self) -> None:
        has_lost_server = self.outcome.failure and any(
            task.run == "attached" for task in self.cluster.planned
        )
        if self._signal and not has_lost_server:
            self.outcome = orders.Outcome(128 + self._signal, self.outcome.failure, is_interrupted=True)
