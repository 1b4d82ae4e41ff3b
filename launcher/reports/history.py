"""A run's restarts, replacements and changes of size, in words."""

from launcher.text import duration, listing, plural
from launcher.timing.model import AttemptRow, Report


def cost(report: Report) -> str:
    """What the run's losses cost, in words. Empty for a run with no loss."""
    parts = [f"{report.attempts} attempts"] * (report.attempts > 1)
    if replaced := sum(len(attempt.replacements) for attempt in report.attempt_log):
        parts.append(f"{plural(replaced, 'task')} lost")
    if not parts and report.goodput in (1, None):
        return ""
    restarting = duration(report.time_lost_s * 1000)
    if report.goodput is None or report.steps_redone is None:
        took = f"restarting took {restarting}, and " * (report.attempts > 1)
        return f"{', '.join(parts)}; {took}an unknown part of the work was done again"
    lost = duration((1 - report.goodput) * report.wall_s * 1000)
    parts.append(f"{plural(report.steps_redone, 'step')} redone")
    return f"{', '.join(parts)}; that cost {lost}, for a goodput of {report.goodput:.1%}"


def lines(report: Report) -> list[str]:
    found = []
    for place, attempt in enumerate(report.attempt_log, 1):
        if report.attempts > 1:
            found.append(f"attempt {place}, {duration(attempt.wall_s * 1000)}: {ending(report, attempt)}")
        found += [f"{'  ' * (report.attempts > 1)}{each}" for each in changes(report, attempt)]
    return found


def ending(report: Report, attempt: AttemptRow) -> str:
    if failure := attempt.failure or (report.failure if attempt is report.attempt_log[-1] else None):
        return f"{failure.task or ''} {failure.reason}".strip()
    if report.status == "running" and attempt is report.attempt_log[-1]:
        return "running"
    return "interrupted" if attempt.interrupted else "ran to the end"


def changes(report: Report, attempt: AttemptRow) -> list[str]:
    earlier = report.attempt_log[: report.attempt_log.index(attempt)]
    were_absent = next((each.absent_hosts for each in reversed(earlier) if _has_connected(each)), {})
    count = plural(sum(name.startswith("/job:") for name in attempt.hosts), "task")
    found = [
        f"with {count}, numbered anew, without {host}: {why}" for host, why in attempt.absent_hosts.items()
    ]
    if _has_connected(attempt) and (
        back := [host for host in were_absent if host not in attempt.absent_hosts]
    ):
        found.append(f"with {count}, since {listing(back)} came back")
    if attempt.steps_kept:
        found.append(f"went on from a snapshot, after step {attempt.steps_kept:,}")
    if attempt.steps_redone:
        found.append(f"made {plural(attempt.steps_redone, 'step')} again")
    for each in attempt.replacements:
        end = "it did not come back" if each.away_s is None else f"replaced in {duration(each.away_s * 1000)}"
        if each.cost_s is not None:
            end += f"; training lost {duration(each.cost_s * 1000)}"
            end += f" and redid {plural(each.steps_redone, 'step')}" if each.steps_redone else ""
        found.append(f"after {duration(each.lost_s * 1000)}, {each.task} {each.reason}; {end}")
    return found


def _has_connected(attempt: AttemptRow) -> bool:
    return any(phase.name == "connect" for phase in attempt.phases)
