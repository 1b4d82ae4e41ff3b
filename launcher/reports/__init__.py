"""A run's summary in each of its forms, one renderer a file."""

from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from launcher.reports import changes, html, perfetto, terminal
from launcher.run_folder import RunFolder
from launcher.text import printable
from launcher.timing.ledger import Ledger
from launcher.timing.model import Report
from launcher.timing.summary import summarise


def publish(folder: RunFolder, ledger: Ledger, warn: Callable[[str], None]) -> Report:
    report, steps = summarise(ledger)
    try:
        folder.write("report.json", msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")
        folder.write("report.html", html.render(report, steps, folder))
        folder.write("trace.json", perfetto.render(report, steps, round(ledger.began * 1e6)))
    except OSError as error:
        warn(
            f"cannot write the report in {folder.path}: {error.strerror}. Fix that, then run `launch report`."
        )
    return report


def rebuild(path: Path | None) -> str:
    folder = RunFolder.find(path)
    ledger = Ledger.of(folder.events())
    report = publish(folder, ledger, lambda text: click.echo(f"launch: {printable(text)}", err=True))
    return terminal.summary(report, folder.path, stream=1) + terminal.failure(report, stream=1)


def compare(before: Path, after: Path) -> str:
    ledgers = [Ledger.of(RunFolder.find(path).events()) for path in (before, after)]
    return changes.describe((before, after), ledgers)
