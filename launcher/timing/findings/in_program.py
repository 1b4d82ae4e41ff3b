"""Findings that need no trace."""

from collections.abc import Iterator

from launcher.text import duration, listing, shorten
from launcher.timing.model import Finding, Report
from launcher.timing.steps import StepBook
from launcher.timing.tally import REBUILDS_OF_A_HABIT


def not_a_number(report: Report) -> Iterator[Finding]:
    firsts = {name: marks[0] for name, marks in report.charts.not_a_number.items()}
    if not firsts:
        return
    name, *others = sorted(firsts, key=lambda name: (round(firsts[name][0]), firsts[name][1] or 0))
    (second, step), last = firsts[name], next(row.last for row in report.metrics if row.name == name)
    when = f"after {duration(max(0, second) * 1000)}" if step is None else f"at step {step:,}"
    evidence = "It was still so at the end." if last is None else "It was finite again later."
    yield Finding(
        "not_a_number",
        f"{shorten(name)} became NaN or infinite {when}",
        evidence + (f" The same befell {listing(list(map(shorten, others)), 4)}." if others else ""),
        "Check the data at that step, lower the learning rate or clip the gradients. "
        "`tf.debugging.enable_check_numerics()` stops at the first op that makes such a value.",
    )


def new_graphs(report: Report, book: StepBook) -> Iterator[Finding]:
    runs = [step for step in report.steps if step.kind == "session"]
    # A graph that grows makes new fetches, and each of those counts as a step of its own.
    grew, calls = sum(step.graph_grew for step in runs), sum(step.count for step in runs)
    steady = [
        each for each in book.by_name().values() if each.count >= REBUILDS_OF_A_HABIT and each.grew <= 1
    ]
    in_setup = min((each.growths_before for each in steady if each.thread != "helper"), default=0)
    if grew - in_setup >= max(REBUILDS_OF_A_HABIT, calls / 5):
        yield Finding(
            "growing_graph",
            "The graph grows at every step",
            f"It had gained ops before {grew:,} of {calls:,} calls of Session.run, each set up anew.",
            "Build all ops before the loop and feed what changes. `graph.finalize()` shows who adds them.",
            max(runs, key=lambda step: step.graph_grew).source,
        )
    for step in report.steps:
        if step.kind == "function" and step.graph_grew >= max(REBUILDS_OF_A_HABIT, step.count / 2):
            yield Finding(
                "retracing",
                f"{shorten(step.name)} builds a new graph at every step",
                f"It was traced again in {step.graph_grew:,} of {step.count:,} calls.",
                "Pass tensors of fixed shapes, not Python numbers, and define it outside the loop.",
                step.source,
            )
