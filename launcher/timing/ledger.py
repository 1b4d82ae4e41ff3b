"""Running totals of a run's events. The live run and `launch report` both build their report from them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.records import events
from launcher.records.placement import Layout
from launcher.text import short_name
from launcher.timing.metrics import MetricBook
from launcher.timing.model import AttemptRow, Phase, Replacement
from launcher.timing.numbering import Numbering
from launcher.timing.progress import ProgressBook, Redone
from launcher.timing.recordings import MOST_OPS, Recordings
from launcher.timing.series import Point, Thinned
from launcher.timing.sharing import SharingBook
from launcher.timing.steps import StepBook
from launcher.timing.training import TrainingBook

_MOST_NOTICES = 100


@dataclass
class TaskAccount:
    planned: events.Planned
    earlier_cpu_s: float = 0
    cpu_s: float | None = None  # in the current attempt
    peak_mb: float | None = None
    sampled: float | None = None
    cores: Thinned = field(default_factory=Thinned)
    resident_mb: Thinned = field(default_factory=Thinned)


class Ledger:
    def __init__(self) -> None:
        self.run: events.RunBegan | None = None
        self.end: events.RunEnded | None = None
        self.began = self.latest = 0.0
        self._paused_s = 0.0  # between a run's end and its resuming
        self._is_attempt_open = False
        self.damaged_lines = 0
        self._leads = 0  # the lead's incarnations, each of which numbers its windows and graphs from 1
        self.joined = False
        self.why_everywhere = ""  # why the script has to run on every worker, as found while it ran
        self.layout: Layout | None = None
        self.attempts: list[AttemptRow] = []
        self.tasks: dict[str, TaskAccount] = {}
        self.steps = StepBook()
        self.training = TrainingBook()
        self.sharing = SharingBook()
        self.metrics = MetricBook()
        self.progress = ProgressBook()
        self._numberings: dict[str, Numbering] = defaultdict(Numbering)
        self.clocks: dict[str, events.Clock] = {}
        self.notices: list[str] = []
        self.notes: dict[str, None] = {}
        self.recordings = Recordings()

    @classmethod
    def of(cls, stored: Iterable[events.Event | None]) -> "Ledger":
        ledger = cls()
        for event in stored:
            try:
                if event:
                    ledger.add(event)
                else:
                    ledger.damaged_lines += 1
            except Exception:  # A task's records may make no sense.
                if not (event and event.task):
                    raise
                ledger.damaged_lines += 1
        return ledger

    def elapsed_s(self, when: float) -> float:
        return round(when - self.began - self._paused_s, 3)

    @property
    def wall_s(self) -> float:
        return self.elapsed_s(self.latest)

    @property
    def incarnations(self) -> int:
        """The next LAUNCH_ATTEMPT. Tasks that were lost together were replaced in one restart."""
        return sum(1 + len({each.lost_s for each in attempt.replacements}) for attempt in self.attempts)

    def add(self, event: events.Event) -> events.Event:
        """Counts an event, and returns it with its steps numbered on from earlier incarnations'."""
        if isinstance(event, events.RunBegan) and self.run:
            self._resume(event)
        self.began = self.began or event.time
        self.latest = max(self.latest, event.time)
        elapsed_s = self.elapsed_s(event.time)
        attempt = self.attempts[-1] if self.attempts else AttemptRow(0, 0, [], None)
        match event:
            case events.RunBegan():
                self.recordings.room += (
                    MOST_OPS[event.trace] - MOST_OPS[self.run.trace if self.run else "sample"]
                )
                self.run = event
            case events.AttemptBegan():
                self._begin_attempt(event, elapsed_s)
            case events.Shrunk():
                attempt.absent_hosts = event.absent
                self._place(event.tasks)
            case events.ClusterKnown():
                self.why_everywhere = event.reason
            case events.StartedOver():
                attempt.phases = [Phase("first start", round(elapsed_s - attempt.began_s, 3))]
                attempt.absent_hosts = {}
                self.training = TrainingBook()
                self._start(events.AttemptBegan(event.tasks, data_parallel=True))
                if self.progress.incarnations and self.progress.incarnations[-1].totals:
                    self.progress.begin_incarnation(len(self.attempts) - 1, elapsed_s)
            case events.Replaced():
                attempt.replacements.append(Replacement(event.task, event.reason, elapsed_s))
                if event.task == self.steps.lead:
                    self._leads += 1
                    self.progress.begin_incarnation(len(self.attempts) - 1, elapsed_s)
            case events.Regrouped():
                self._regroup(event, attempt)
            case events.Resumed():
                self._numberings[event.task].skip(event)
            case events.Returned():
                for each in attempt.replacements:
                    if each.task == event.task and each.away_s is None:
                        each.away_s = round(elapsed_s - each.lost_s, 3)
            case events.Started() if event.task in self.tasks:
                self._begin_incarnation(event.task)
            case events.PhaseEnded():
                before_s = attempt.began_s + sum(phase.seconds for phase in attempt.phases)
                attempt.phases.append(Phase(event.name, max(0.0, round(elapsed_s - before_s, 3))))
            case events.Training():
                self.training.add(event)
            case events.Sharing():
                self.sharing.add(event)
            case events.Placed():
                self.layout = event.layout
            case events.Joining():
                self.joined = True
            case events.Clock():
                self.clocks[event.host] = event
            case events.Usage():
                for name, sample in event.tasks.items():
                    if name in self.tasks:
                        _add_usage(self.tasks[name], elapsed_s, *sample)
            case events.Exited() if event.task in self.tasks:
                task = self.tasks[event.task]
                is_command = self.run and self.run.program == "command"  # Its shell may not have waited.
                cpu_s = max(event.cpu_s, task.cpu_s or 0) if is_command else event.cpu_s
                task.cpu_s, task.peak_mb = cpu_s, max(task.peak_mb or 0, event.peak_rss_mb)
            case events.Steps():
                self.steps.add(event := self._numberings[event.task].continued(event))
                is_lead = event.task == self.steps.lead
                self.metrics.add(event, elapsed_s, "" if is_lead else f" ({short_name(event.task)})")
            case events.Graph():
                self.recordings.describe(event, self._leads)
            case events.Note() if len(self.notes) < _MOST_NOTICES:
                self.notes[event.text] = None
            case events.Trace() | events.Profile():
                self.recordings.add(event, self._leads, self._offset_us)
            case events.Notice() if len(self.notices) < _MOST_NOTICES:
                self.notices.append(event.text)
            case events.AttemptEnded():
                attempt.wall_s, attempt.failure = round(elapsed_s - attempt.began_s, 3), event.failure
                self._is_attempt_open = False
            case events.RunEnded():
                self.end = event
                if self.run and attempt.began_s >= self.elapsed_s(self.run.time):
                    attempt.interrupted = event.status == "interrupted"
        is_from_lead = self.progress.incarnations and event.task == self.steps.lead
        if is_from_lead and isinstance(event, events.Steps | events.Resumed | events.Fitting):
            self.progress.add(event, elapsed_s)
        return event

    def _regroup(self, event: events.Regrouped, attempt: AttemptRow) -> None:
        steps, seconds, _ = self.progress.regrouping
        self.progress.regrouping = Redone(steps + event.steps_redone, seconds + event.lost_s)
        for latest in attempt.replacements[-1:]:
            latest.cost_s = round((latest.cost_s or 0) + event.lost_s, 3)
            latest.steps_redone = (latest.steps_redone or 0) + event.steps_redone

    def _resume(self, event: events.RunBegan) -> None:
        if self._is_attempt_open:
            attempt = self.attempts[-1]
            attempt.wall_s = round(self.wall_s - attempt.began_s, 3)
            attempt.failure = events.Failure(None, "its launcher was killed")
            if attempt.phases and attempt.phases[-1].name == "servers":
                job_s = attempt.wall_s - sum(phase.seconds for phase in attempt.phases)
                attempt.phases.append(Phase("job", max(0.0, round(job_s, 3))))
        if self.end and self.end.status == "succeeded":  # What follows is new work.
            self.progress = ProgressBook()
        self._paused_s += event.time - self.latest
        self.latest, self.end, self._is_attempt_open = event.time, None, False

    def _offset_us(self, task: str) -> int:
        clock = self.clocks.get(self.tasks[task].planned.host) if self.clocks and task in self.tasks else None
        return round(clock.offset_s * 1e6) if clock else 0

    def _begin_attempt(self, event: events.AttemptBegan, elapsed_s: float) -> None:
        self.attempts.append(AttemptRow(elapsed_s, 0, [], None))
        self._is_attempt_open = True
        self.progress.begin_incarnation(len(self.attempts) - 1, elapsed_s)
        self._start(event)

    def _start(self, event: events.AttemptBegan) -> None:
        self._leads += 1
        self.metrics.restart()
        self.training.plan(event)
        self._place(event.tasks)
        for planned in event.tasks:
            self._begin_incarnation(planned.name)

    def _place(self, tasks: list[events.Planned]) -> None:
        self.attempts[-1].hosts = {planned.name: planned.host for planned in tasks}
        self.steps.workers -= {planned.name for planned in tasks}
        self.steps.workers |= {planned.name for planned in tasks if planned.run == "steps"}
        for planned in tasks:
            self.tasks.setdefault(planned.name, TaskAccount(planned)).planned = planned
            if planned.lead:
                self.steps.lead = planned.name

    def _begin_incarnation(self, name: str) -> None:
        self.steps.restart(name)
        self._numberings[name].restart()
        if (task := self.tasks[name]).cpu_s is not None:
            task.earlier_cpu_s, task.cpu_s, task.sampled = task.earlier_cpu_s + task.cpu_s, 0, None


def _add_usage(task: TaskAccount, when: float, cpu_s: float, resident_mb: float) -> None:
    if task.sampled is not None and when > task.sampled:
        cores = max(0, cpu_s - (task.cpu_s or 0)) / (when - task.sampled)
        task.cores.add(Point(when, 0, round(cores, 2)))
    task.resident_mb.add(Point(when, 0, resident_mb))
    task.sampled, task.cpu_s = when, max(cpu_s, task.cpu_s or 0)
    task.peak_mb = max(task.peak_mb or 0, resident_mb)
