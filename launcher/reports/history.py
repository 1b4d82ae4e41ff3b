"""A run's restarts, replacements and changes of size, in words."""

from launcher.text import duration, listing, plural
from launcher.timing.model import AttemptRow, Report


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
    for each in attempt.replacements:
        end = "it did not come back" if each.away_s is None else f"replaced in {duration(each.away_s * 1000)}"
        found.append(f"after {duration(each.lost_s * 1000)}, {each.task} {each.reason}; {end}")
    return found


def _has_connected(attempt: AttemptRow) -> bool:
    return any(phase.name == "connect" for phase in attempt.phases)
