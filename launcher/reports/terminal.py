"""The report in one screen."""

import heapq
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from launcher.reports import history, sharing
from launcher.reports.screen import Cell, plain, render, table
from launcher.text import duration, listing, number, plural, short_name, shorten, size, without_dumps
from launcher.timing.model import PARTS, Report, TaskRow, TransferRow

_STATUS_STYLES = {
    "succeeded": "bold green",
    "failed": "bold red",
    "interrupted": "bold yellow",
    "running": "bold blue",
}
_MOST_STEPS, _MOST_TASKS, _MOST_OPS, _MOST_TRANSFERS = 5, 8, 3, 3
_MOST_LAYERS, _MOST_METRICS, _MOST_NOTICES = 4, 8, 5
_BAR_WIDTH = 12


def summary(report: Report, page: Path, stream: int, with_notices: bool = False) -> str:
    """The report as text. Notices are optional, since a run's own terminal showed them as they came."""
    return render(_sections(report, with_notices), stream) + render([plain(f"report: {page}")], stream, False)


def failure(report: Report, stream: int) -> str:
    """The failure as text. It is printed last, where the user looks first."""
    if not (failed := report.failure):
        return ""
    is_traceback = failed.reason.startswith("raised")
    # A traceback ends with its message, which need not stand twice.
    reason = failed.reason.partition(":")[0] if is_traceback else failed.reason
    parts = [plain(f"launch: {failed.task + ' ' if failed.task else ''}{reason}", "bold red")]
    if failed.details and is_traceback:
        parts.insert(0, plain(without_dumps(failed.details.rstrip())))
    elif failed.details:
        parts += [plain("Its last log lines:")] * bool(failed.task)
        parts += [plain(f"  {line}") for line in without_dumps(failed.details).splitlines()]
    parts += [plain(line) for line in failed.stacks.splitlines()]
    if failed.diagnosis:
        parts.append(plain(f"launch: hint: {failed.diagnosis}", "bold"))
    return render(["", *parts], stream, wrap=False)


def _sections(report: Report, with_notices: bool) -> Iterator[RenderableType]:
    phases = ", ".join(f"{phase.name} {max(0, phase.seconds):.1f} s" for phase in report.phases)
    yield ""
    yield (
        plain(f"{report.title} ", "bold")
        + plain(report.status, _STATUS_STYLES[report.status])
        + plain(f" after {duration(report.wall_s * 1000)}" + (f": {phases}" if phases else ""))
    )
    if cost := history.cost(report):
        yield plain(cost)
    if len(lines := history.lines(report)) > _MOST_STEPS:
        yield plain(f"  {len(lines) - _MOST_STEPS} earlier lines are on the page")
    for line in lines[-_MOST_STEPS:]:
        yield plain(f"  {line}")
    for section in (_loop, _findings, *[_notices] * with_notices, _steps, _metrics, _tasks, _layers, _ops):
        if parts := list(section(report)):
            yield from ["", *parts]
    yield ""
    for note in report.notes:
        yield plain(note, "dim")


def _loop(report: Report) -> Iterator[RenderableType]:
    if loop := report.loop:
        shares = [f"{share:.0%} {PARTS[part]}" for part, share in loop.shares.items() if share >= 0.005]
        yield plain(f"The loop took {duration(loop.seconds * 1000)}: {', '.join(shares)}.", "bold")
        rest = f"Set-up, first calls and the rest of the job took {duration(loop.setup_s * 1000)}"
        tracing = f", of which tracing {duration(loop.tracing_s * 1000)}" if loop.tracing_s else ""
        yield plain(f"{rest}{tracing}.", "dim")
    if report.sharing:
        yield plain(sharing.sentence(report.sharing))


def _findings(report: Report) -> Iterator[RenderableType]:
    for finding in report.findings:
        yield plain(f"! {finding.text}", "bold yellow") + plain(
            f" ({finding.source})" if finding.source else ""
        )
        yield Padding(plain(f"{finding.evidence} {finding.advice.replace('`', '')}"), (0, 0, 0, 2))


def _notices(report: Report) -> Iterator[RenderableType]:
    for notice in report.notices[:_MOST_NOTICES]:
        yield plain("Notice: ", "yellow") + plain(notice.partition("\n")[0])
    yield from _rest(len(report.notices) - _MOST_NOTICES, "more notice")


def _steps(report: Report) -> Iterator[RenderableType]:
    rows = [
        [
            shorten(step.name, 44),
            f"{step.count:,}",
            *map(_time, (step.first_ms, step.p50_ms, step.p95_ms, step.input_ms, step.between_ms)),
            f"{step.items_per_s:,.0f}" if step.items_per_s else "",
        ]
        for step in report.steps[:_MOST_STEPS]
    ]
    if rows:
        yield table(["step", "calls", "first", "p50", "p95", "input", "between", "items/s"], rows)
    yield from _rest(len(report.steps) - _MOST_STEPS, "more step")


def _metrics(report: Report) -> Iterator[RenderableType]:
    if values := [f"{shorten(row.name, 30)} {number(row.last)}" for row in report.metrics]:
        yield plain(f"Last values: {listing(values, _MOST_METRICS)}")


def _layers(report: Report) -> Iterator[RenderableType]:
    rows = [
        [
            shorten(layer.name, 30),
            short_name(layer.task),
            layer.source or "",
            *(
                _time(ms or None)
                for ms in (layer.total_ms, layer.forward_ms, layer.backward_ms, layer.update_ms)
            ),
            size(layer.parameter_bytes) if layer.parameter_bytes else "-",
        ]
        for layer in report.layers[:_MOST_LAYERS]
    ]
    if len(rows) > 1:
        yield table(
            ["layer", "where", "line", "total", "forward", "backward", "update", "weights"],
            rows,
            text_columns=3,
        )
        yield from _rest(len(report.layers) - _MOST_LAYERS, "more row")


def _tasks(report: Report) -> Iterator[RenderableType]:
    busiest = heapq.nlargest(_MOST_TASKS, report.tasks, lambda task: (task.compute_ms or 0, task.cpu_s or 0))
    has_hosts = len({task.host for task in report.tasks}) > 1
    rows: list[list[Cell]] = [
        [
            task.name,
            task.host if has_hosts else "",
            "-" if task.cpu_s is None else f"{task.cpu_s:,.1f} s",
            "-" if task.peak_rss_mb is None else size(task.peak_rss_mb * 1e6),
            *map(_time, (task.compute_ms, task.transfer_ms, task.idle_ms)),
            _bar(task),
        ]
        for task in report.tasks
        if task in busiest
    ]
    if rows:
        yield table(
            ["task", "host", "CPU", "memory", "compute", "transfer", "idle", ""], rows, text_columns=2
        )
    yield from _rest(len(report.tasks) - _MOST_TASKS, "less busy task")
    if traced := report.traced_step:
        calls = plural(traced.calls, "traced call")
        how = (
            f", scaled from {calls} of {duration(traced.traced_ms)}" if traced.traced_ms else f" over {calls}"
        )
        yield plain(f"The split is of {shorten(traced.name, 40)}: {duration(traced.mean_ms)}{how}.", "dim")


def _ops(report: Report) -> Iterator[RenderableType]:
    main = [op for op in report.ops if report.traced_step and op.step == report.traced_step.name]
    rows = [
        [
            f"{shorten(op.layer or op.name, 44)} ({op.type})",
            short_name(op.task),
            op.source or "",
            _time(op.ms_per_step),
            "",
        ]
        for op in main[:_MOST_OPS]
    ]
    rows += [
        [
            _tensors(transfer),
            f"{short_name(transfer.source)} > {short_name(transfer.destination)}",
            "",
            _time(transfer.ms_per_step),
            "size unknown" if transfer.bytes_per_step is None else size(transfer.bytes_per_step),
        ]
        for transfer in report.transfers[:_MOST_TRANSFERS]
    ]
    if rows:
        yield table(["top ops and transfers", "where", "line", "per step", ""], rows, text_columns=3)
        if report.traced_step and report.traced_step.traced_ms:
            yield plain("The times of layers, ops and transfers are scaled to an untraced call.", "dim")


def _tensors(transfer: TransferRow) -> str:
    """Names a row's one tensor, or counts several, since its bytes are the total of them all."""
    if transfer.count_per_step <= 1:
        return f"{shorten(transfer.largest, 44)} (sent)"
    largest = f", the largest {size(transfer.largest_bytes)}" if transfer.largest_bytes else ""
    return f"{round(transfer.count_per_step, 1):,g} tensors sent{largest}"


def _bar(task: TaskRow) -> Text:
    if task.compute_ms is None or task.idle_ms is None:
        return Text()
    busy_ms = task.compute_ms + (task.transfer_ms or 0)
    computing, busy = (
        round(_BAR_WIDTH * ms / ((busy_ms + task.idle_ms) or 1)) for ms in (task.compute_ms, busy_ms)
    )
    return Text.assemble(
        ("#" * computing, "blue"), ("=" * (busy - computing), "yellow"), ("." * (_BAR_WIDTH - busy), "dim")
    )


def _rest(count: int, noun: str) -> Iterator[RenderableType]:
    if count > 0:
        yield plain(f"and {plural(count, noun)}", "dim")


def _time(ms: float | None) -> str:
    return "-" if ms is None else duration(ms)
