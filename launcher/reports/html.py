"""`report.html`: one file that needs no network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from launcher import text
from launcher.timing.breakdown import Breakdown, grouped
from launcher.timing.critical_path import critical_path
from launcher.timing.model import Report
from launcher.timing.samples import Sample
from launcher.timing.stretches import lanes

_MOST_CALLS, _MOST_STEPS = 6, 8
_MOST_SLICES = 15_000  # in one call; the shortest give way

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("launcher.reports", "page"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: text.printable(value) if type(value) is str else value,
)
_environment.filters |= {
    "duration": lambda ms: "\N{EN DASH}" if ms is None else text.duration(ms),
    "size": lambda count: "\N{EN DASH}" if count is None else text.size(count),
    "short": text.short_name,
    "plural": text.plural,
}
_template = _environment.get_template("report.html")


def render(report: Report, steps: Sequence[Breakdown]) -> bytes:
    tasks = [task.name for task in report.tasks]
    samples = [step.typical for step in steps[:_MOST_STEPS]]
    if steps:
        samples[1:1] = [sample for sample in steps[0].samples if sample is not steps[0].typical][
            1 - _MOST_CALLS :
        ]
    data = {
        "tasks": tasks,
        "calls": [_timeline(sample, tasks) for sample in samples],
        "charts": msgspec.to_builtins(report.charts),
        "steps": [step.name for step in report.steps],
        "transfers": msgspec.to_builtins(report.transfers),
    }
    title = Path(report.command[0]).name if report.command and report.command[0] else "cluster"
    return _template.render(report=report, data=data, title=title).encode(errors="backslashreplace")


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
