"""`report.html`: one file that needs no network."""

import re
import time
import urllib.parse
from collections.abc import Sequence
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup, escape

from launcher import task_logs, text
from launcher.reports import drawing, history, sharing
from launcher.run_folder import RunFolder
from launcher.timing.breakdown import Breakdown, grouped
from launcher.timing.critical_path import critical_path
from launcher.timing.model import PARTS, Report
from launcher.timing.samples import Sample
from launcher.timing.stretches import lanes

_MOST_CALLS, _MOST_STEPS = 6, 8
_MOST_SLICES = 15_000  # in one call; the shortest give way
_IN_BACKTICKS = re.compile(r"`([^`\n]+)`")


def _with_code(sentence: str) -> Markup:
    escaped = str(escape(text.printable(sentence)))
    return Markup(_IN_BACKTICKS.sub(r"<code>\1</code>", escaped))


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("launcher.reports", "page"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: text.printable(value) if type(value) is str else value,
)
_environment.filters |= {
    "duration": lambda ms: "\N{EN DASH}" if ms is None else text.duration(max(0, ms)),
    "size": lambda count: "\N{EN DASH}" if count is None else text.size(count),
    "short": text.short_name,
    "plural": text.plural,
    "percent": lambda share: "<1%" if share < 0.005 else f"{share:.0%}",
    "with_code": _with_code,
    # A text fragment, by which a browser scrolls to those words.
    "end_of_attempt": lambda number: f"#:~:text={urllib.parse.quote(task_logs.attempt_begins(number + 1))}",
}
_template = _environment.get_template("report.html")


def render(
    report: Report,
    steps: Sequence[Breakdown],
    folder: RunFolder | None = None,
    refresh_s: float = 0,
    key: str = "",
) -> bytes:
    """Renders the page. With the `folder` that it goes into, a failure links to the logs there.

    A page with `refresh_s` keeps itself current, from later pages that have the same `key`.
    """
    tasks = [task.name for task in report.tasks]
    samples = [step.typical for step in steps[:_MOST_STEPS]]
    if steps:
        others = [sample for sample in steps[0].samples if sample is not steps[0].typical]
        samples[1:1] = others[1 - _MOST_CALLS :]
    data: dict[str, Any] = {
        "tasks": tasks,
        "calls": [_timeline(sample, tasks) for sample in samples],
        "charts": msgspec.to_builtins(report.charts),
        "steps": [step.name for step in report.steps],
        "transfers": msgspec.to_builtins(report.transfers),
        "key": key,
    }
    if refresh_s:
        data |= {"refresh_s": refresh_s, "written": time.time()}
    logs = _logs(report, folder) if folder else {}
    changes = [history.changes(report, attempt) for attempt in report.attempt_log]
    page = _template.render(
        report=report,
        changes=changes,
        cost=history.cost(report),
        data=data,
        title=report.title,
        logs=logs,
        drawing=report.placement and drawing.of(report.placement),
        sharing=report.sharing and sharing.sentence(report.sharing),
        parts=PARTS,
    )
    return page.encode(errors="backslashreplace")


def _logs(report: Report, folder: RunFolder) -> dict[str, list[str]]:
    """For each task that has a log, its relative path, and then that of its older part if it has one."""
    return {
        task.name: [path.relative_to(folder.path).as_posix() for path in paths]
        for task in report.tasks
        if (paths := folder.log_parts(task.name))
    }


def _timeline(sample: Sample, tasks: list[str]) -> dict[str, Any]:
    """Rows of numbers, with each name stored once. Tasks that the plan doesn't know are added to `tasks`."""
    critical = set(map(id, critical_path(sample).links))
    names: dict[str, int] = {}

    def place(task: str) -> int:
        if task not in tasks:
            tasks.append(task)
        return tasks.index(task)

    def name(value: str) -> int:
        return names.setdefault(value, len(names))

    ops = []
    longest = sorted(sample.ops, key=lambda op: op.start - op.end)[:_MOST_SLICES]
    for task, own in grouped(longest, lambda op: op.task).items():
        for op, lane in zip(own, lanes(own), strict=True):
            when = op.start - sample.start, op.end - sample.start
            ops.append([place(task), lane, *when, name(op.name), name(op.type), int(id(op) in critical)])
    transfers = [
        [
            *(place(each.source), place(each.destination)),
            *(each.start - sample.start, each.end - sample.start),
            *(name(each.tensor), each.bytes, int(id(each) in critical)),
        ]
        for each in sorted(sample.transfers, key=lambda each: each.start - each.end)[:_MOST_SLICES]
    ]
    call = {"step": sample.step, "call": sample.call, "calls": sample.calls, "length": sample.length}
    return {**call, "names": list(names), "ops": ops, "transfers": transfers}
