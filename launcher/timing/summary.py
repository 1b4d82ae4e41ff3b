"""A Ledger to a Report."""

import datetime
import itertools

from msgspec.structs import replace

from launcher.records.events import FORMAT, Failure
from launcher.text import listing, plural, short_name
from launcher.timing import analysis, findings, gain
from launcher.timing.breakdown import Breakdown
from launcher.timing.ledger import Ledger, TaskAccount
from launcher.timing.loop import Account, split_of_gaps
from launcher.timing.model import AttemptRow, Charts, ClockRow, Phase, Report, SharedStep, StepRow, TaskRow
from launcher.timing.plumbing import Shared
from launcher.timing.samples import Sample

_NEXT_PHASE = dict(itertools.pairwise(("", "connect", "import", "servers", "job", "stop")))
_NEXT_PHASE["first start"] = "connect"
_CUT_OFF = Failure(None, "the record stops short: its launcher was killed")
_COMMAND = (
    "--no-python: a command is not looked into, so there are no steps, metrics, ops or transfers. "
    "Its CPU time and memory include the processes that it started."
)
_OWN_PLACE = "No goodput or steps redone: only the script knows where it went on after its restart."
_UNHEARD = "The script was lost abruptly, so up to 2 s of steps may be missing from those redone."

_NO_WORK = (
    "no server did any work: the job ran in its own process. Let `launch place SPEC JOB.py` spread it. "
    "Or open a Session on $LAUNCH_TARGET or call tf.config.experimental_connect_to_cluster, and place ops "
    "with tf.device('/job:NAME/task:N')."
)


def summarise(ledger: Ledger, is_live: bool = False) -> tuple[Report, list[Breakdown]]:
    """The report, and the traced steps behind it, the main one first."""
    run, end, wall_s = ledger.run, ledger.end, ledger.wall_s
    attempts = [each if each.wall_s else _so_far(each, wall_s) for each in ledger.attempts]
    report = Report(
        format=FORMAT,
        status=end.status if end else "running" if is_live else "interrupted",
        exit_code=end.exit_code if end else None,
        attempts=len(attempts),
        wall_s=wall_s,
        failure=end.failure if end else None if is_live else _CUT_OFF,
        command=run.command if run else [],
        backend=run.backend if run else "",
        began=datetime.datetime.fromtimestamp(ledger.began, datetime.UTC).isoformat(timespec="seconds"),
        notices=ledger.notices,
        phases=attempts[-1].phases if attempts else [],
        attempt_log=attempts,
        time_lost_s=_time_lost(ledger),
        tasks=list(map(_task_row, ledger.tasks.values())),
        steps=ledger.steps.rows(),
        metrics=ledger.metrics.rows(),
        clocks=[
            ClockRow(host, round(clock.offset_s * 1000, 3), round(clock.error_s * 1000, 3))
            for host, clock in ledger.clocks.items()
        ],
        placement=ledger.layout,
        charts=_charts(ledger),
    )
    _count_losses(report, ledger)
    if ledger.damaged_lines and not is_live:  # A live run may be in the middle of a line.
        report.notes.append(f"events.jsonl has {plural(ledger.damaged_lines, 'line')} cut off or damaged.")
    if any(task.run == "attached" for task in report.tasks):
        report.notes.append(
            "Attached servers were not started by launch: no CPU time, memory or logs for them."
        )
    book, planned = ledger.steps, [task.planned for task in ledger.tasks.values()]
    spans = {step.name for step in report.steps if step.kind == "span"}
    samples = ledger.recordings.samples(
        planned, spans, book.peers, Shared(ledger.sharing.steps, book.workers)
    )
    traced = analysis.breakdowns(book, samples)
    steps, account = analysis.ranked(book, traced), Account(book, traced)
    report.loop = account.row(_job_seconds(attempts))
    for row in report.steps:
        _refine(row, traced.get(row.name))
    report.notes += ledger.notes
    if end and (unfinished := sorted(map(short_name, book.unfinished))):
        report.notes.append(
            f"{listing(unfinished)} ended abruptly: up to 2 s of steps and metrics are missing."
        )
    is_command = bool(run and run.program == "command")
    if steps:
        analysis.fill_in(report, steps)
    elif is_command:
        report.notes.append(_COMMAND)
    else:
        why = "--trace is off" if run and run.trace == "off" else "no op was seen in a traced step"
        why = "no step has been traced yet" if is_live and why.startswith("no op") else why
        why = "the main step was not traced" if traced or ledger.notes else why
        report.notes.append(f"No op times, transfers or critical path: {why}.")
    if ledger.recordings.dropped:
        report.notes.append("Tracing reached its limit; later steps were timed but not traced.")
    gained = None
    if shared := ledger.sharing.ranked(book, traced):
        main = shared[0][0]
        report.sharing = SharedStep(main.step, main.workers, round(main.shared_share, 4), main.bytes_per_step)
        hosts = {task.name: task.host for task in planned}
        gained = gain.estimate(
            (ledger.sharing.as_reported(each.step) for each, _ in shared), account, traced, hosts
        )
        report.sharing.estimated_speedup = 1.0 if main.reason else gained and round(gained.speedup, 2)
    report.findings = findings.find(report, account, traced, steps[0] if steps else None, shared, gained)
    if report.status == "succeeded" and not is_command and _servers_idled(ledger, report, samples):
        report.warnings.append(_NO_WORK)
    report.warnings += ledger.training.warnings(report.status == "succeeded")
    return report, steps


def _so_far(attempt: AttemptRow, wall_s: float) -> AttemptRow:
    """An attempt that has not ended, with the phase that it is in."""
    own_s, phases = round(wall_s - attempt.began_s, 3), attempt.phases
    rest_s = round(own_s - sum(phase.seconds for phase in phases), 3)
    name = _NEXT_PHASE.get(phases[-1].name if phases else "")
    return replace(
        attempt, wall_s=own_s, phases=[*phases, Phase(name, rest_s)] if name and rest_s > 0 else phases
    )


def _job_seconds(attempts: list[AttemptRow]) -> float:
    return sum(phase.seconds for each in attempts for phase in each.phases if phase.name == "job")


def _refine(row: StepRow, step: Breakdown | None) -> None:
    """Corrects a row's input and gap by the trace, which shows a graph's `next()` and ops between steps."""
    if row.input_ms is None:
        return
    if not (step and step.is_whole and step.tally):
        row.input_ms = row.input_ms or None
        return
    if row.between_ms:
        row.between_ms = round(split_of_gaps(step.tally, step).overhead / step.tally.gaps.count / 1000, 4)
    gaps, share = step.tally.gaps, step.split.input / sum(step.split)
    waited_ms = share * step.tally.usual.mean_ms + gaps.input / max(1, gaps.count) / 1000
    row.input_ms = round(max(row.input_ms, waited_ms), 4)


def _servers_idled(ledger: Ledger, report: Report, samples: list[Sample]) -> bool:
    servers = [task for task in report.tasks if task.is_server]
    names = {task.name for task in servers}
    watched = any(sample.ops and names <= sample.tasks for sample in samples)
    if ledger.joined and (not watched or any(op.task in names for sample in samples for op in sample.ops)):
        return False
    # Work that was not seen, between traces or for another process, would show in their CPU time.
    return bool(servers) and all((task.cpu_s or 0) < 1 for task in servers)


def _task_row(task: TaskAccount) -> TaskRow:
    return TaskRow(
        name=task.planned.name,
        run=task.planned.run,
        host=task.planned.host,
        cpu_s=None if task.cpu_s is None else round(task.earlier_cpu_s + task.cpu_s, 3),
        peak_rss_mb=task.peak_mb,
    )


def _count_losses(report: Report, ledger: Ledger) -> None:
    progress = ledger.progress
    redone = progress.redone(ledger.steps.by_name())
    for at, attempt in enumerate(report.attempt_log):
        own = [
            (incarnation, each)
            for incarnation, each in zip(progress.incarnations, redone, strict=True)
            if incarnation.attempt == at
        ]
        attempt.steps_kept = sum(incarnation.skipped.total() for incarnation, _ in own[:1])
        if all(each for _, each in own):
            attempt.steps_redone = sum(each.steps for _, each in own if each)
    known = [each for each in (*redone, progress.regrouping) if each]
    if None in redone:
        report.notes.append(_OWN_PLACE)
        return
    lost_s = progress.idle_s(report.wall_s) + sum(each.seconds for each in known)
    report.steps_redone = sum(each.steps for each in known)
    report.goodput = round(min(1.0, max(0.0, 1 - lost_s / report.wall_s)), 4) if report.wall_s else 1.0
    if any(each.is_lower_bound for each in known):
        report.notes.append(_UNHEARD)


def _time_lost(ledger: Ledger) -> float:
    """The total time from the end of each attempt's job to the start of the next one's."""
    lost_s, stopped_s = 0.0, None
    for attempt in ledger.attempts:
        at_s = attempt.began_s
        for phase in attempt.phases:
            if phase.name == "job":
                if stopped_s is not None or attempt is not ledger.attempts[0]:
                    lost_s += at_s - (stopped_s or 0)
                stopped_s = at_s + phase.seconds
            at_s += phase.seconds
    return round(lost_s, 3)


def _charts(ledger: Ledger) -> Charts:
    means = {name: tally.means.points() for name, tally in ledger.steps.by_name().items()}
    tasks = ledger.tasks.items()
    return Charts(
        step_ms={
            name: [(at + 2, round(us / 1000, 3)) for at, us in points]
            for name, points in means.items()
            if points
        },
        metrics=ledger.metrics.by_second(),
        cpu_cores={name: points for name, task in tasks if (points := task.cores.by_time())},
        rss_mb={name: points for name, task in tasks if (points := task.resident_mb.by_time())},
        metrics_by_step=ledger.metrics.by_step(),
        not_a_number=ledger.metrics.not_a_number(),
    )
