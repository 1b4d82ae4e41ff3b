"""A run's summary in each of its forms, one renderer a file."""

from collections.abc import Callable, Sequence
from pathlib import Path

import click
import msgspec

from launcher import codec, run_lock
from launcher.errors import InputError
from launcher.reports import changes, html, perfetto, sweep, terminal
from launcher.run_folder import RunFolder
from launcher.text import printable
from launcher.timing.breakdown import Breakdown
from launcher.timing.ledger import Ledger
from launcher.timing.model import Report
from launcher.timing.summary import summarise


def publish(folder: RunFolder, ledger: Ledger, warn: Callable[[str], None], is_live: bool = False) -> Report:
    report, steps = summarise(ledger, is_live)
    try:
        if not is_live:  # A live run's pages are written by its launcher.
            _write_pages(folder, ledger, report, steps)
        folder.write("trace.json", perfetto.render(report, steps, round(ledger.began * 1e6)))
    except OSError as error:
        warn(
            f"cannot write the report in {folder.path}: {error.strerror}. Fix that, then run `launch report`."
        )
    return report


def publish_live(folder: RunFolder, ledger: Ledger, refresh_s: float) -> None:
    """Writes a running job's report, without trace.json, which may be large."""
    _write_pages(folder, ledger, *summarise(ledger, is_live=True), refresh_s)


def _write_pages(
    folder: RunFolder, ledger: Ledger, report: Report, steps: list[Breakdown], refresh_s: float = 0
) -> None:
    folder.write("report.json", msgspec.json.format(codec.encode(report, spell_out=True), indent=1) + b"\n")
    folder.write("report.html", html.render(report, steps, folder, refresh_s, key=repr(ledger.began)))


def rebuild(path: Path | None) -> str:
    folder = RunFolder.find(path)
    is_live = run_lock.is_live(folder)
    ledger = Ledger.of(folder.events())
    report = publish(folder, ledger, lambda text: click.echo(f"launch: {printable(text)}", err=True), is_live)
    summary = terminal.summary(report, folder.file("report.html"), stream=1, with_notices=True)
    return summary + terminal.failure(report, stream=1)


def compare(paths: Sequence[Path]) -> str:
    found = [RunFolder.find(path) for path in paths] or sorted(RunFolder.all(), key=lambda each: each.path)
    if not found:
        raise InputError("no run was started from this folder; name some: launch compare RUN_DIR RUN_DIR")
    # `runs/*` names the latest twice.
    folders = found if len(paths) == 2 else list({each.path.resolve(): each for each in found}.values())
    if len(folders) != 2:
        return sweep.describe(folders, [Ledger.of(each.events(*sweep.EVENTS)) for each in folders])
    ledgers = [Ledger.of(each.events()) for each in folders]
    return (
        f"{sweep.describe(folders, ledgers)}\n{changes.describe((folders[0].path, folders[1].path), ledgers)}"
    )
