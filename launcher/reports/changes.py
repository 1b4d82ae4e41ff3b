"""What `launch compare` prints."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from launcher.reports.screen import Cell, plain, render, table
from launcher.text import duration, shorten, size
from launcher.timing import comparison
from launcher.timing.ledger import Ledger
from launcher.timing.model import Report
from launcher.timing.summary import summarise

_MOST_ROWS = 12
_STYLES = {"faster": "bold green", "slower": "bold red"}


def describe(paths: tuple[Path, Path], ledgers: list[Ledger]) -> str:
    before, after = (summarise(ledger)[0] for ledger in ledgers)
    changes = comparison.steps(*(ledger.steps for ledger in ledgers))
    heads = [
        plain(f"{label}  {path}: {' '.join(run.command)}, {run.status} after {duration(run.wall_s * 1000)}")
        for label, path, run in zip(("before", "after "), paths, (before, after), strict=True)
    ]
    return render(heads, stream=1, wrap=False) + render(_sections(before, after, changes), stream=1)


def _sections(
    before: Report, after: Report, changes: list[comparison.StepChange]
) -> Iterator[RenderableType]:
    rows: list[list[Cell]] = []
    for change in sorted(changes, key=lambda change: change.verdict not in _STYLES)[:_MOST_ROWS]:
        old, new, verdict = change.before_ms, change.after_ms, str(change.verdict)
        if verdict in _STYLES and old and new:
            verdict = f"{max(old, new) / min(old, new):.3g} times {verdict}"
        times = ["-" if ms is None else duration(ms) for ms in (old, new)]
        rows.append([shorten(change.name, 50), *times, plain(verdict, _STYLES.get(change.verdict, "dim"))])
    if rows:
        yield ""
        yield table(["step and its gap (p50)", "before", "after", ""], rows)
    for heading, places, show in (
        ("where, per step", comparison.places(before, after, changes), duration),
        ("bytes per step", comparison.traffic(before, after), size),
    ):
        if places:
            cells = [
                [shorten(each.what, 70), show(each.before), show(each.after)] for each in places[:_MOST_ROWS]
            ]
            yield ""
            yield table([heading, "before", "after"], cells)
    yield ""
    for label, run, other in (("Gone", before, after), ("New", after, before)):
        for finding in run.findings:
            if finding.kind not in {each.kind for each in other.findings}:
                yield plain(f"{label}: {finding.text}")
    if not any(change.verdict in _STYLES for change in changes):
        yield plain("No step's time changed by more than noise.")
