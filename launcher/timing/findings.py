"""What to change, in plain words. Each rule needs a wide margin, so that a healthy run has no findings."""

from collections.abc import Iterator

from launcher.text import duration, listing, plural, short_name, shorten, size
from launcher.timing.breakdown import Breakdown
from launcher.timing.model import Finding, Report

MOST = 5
_LARGE_BYTES = 1_000_000
_SMALL_STEP_MS = 20


def find(report: Report, main: Breakdown | None) -> list[Finding]:
    found = list(_growing_graph(report))
    if main:
        found += _one_task(report, main) or [*_late_task(main)] or [*_busy_task(main)]
        found += [*_large_transfers(main), *_overhead(report, main)]
    return found[:MOST]


def _growing_graph(report: Report) -> Iterator[Finding]:
    runs = [step for step in report.steps if step.kind == "session"]
    # A graph that grows makes new fetches, and each of those counts as a step of its own.
    grew, calls = sum(step.graph_grew for step in runs), sum(step.count for step in runs)
    if grew >= 8 and grew >= calls / 5:
        yield Finding(
            "growing_graph",
            "The graph grows at every step",
            f"It had gained ops before {grew:,} of {calls:,} calls of Session.run, each set up anew.",
            "Build all ops before the loop and feed what changes. graph.finalize() shows who adds them.",
        )
    for step in report.steps:
        if step.kind == "function" and step.graph_grew >= max(8, step.count / 2):
            yield Finding(
                "retracing",
                f"{shorten(step.name)} builds a new graph at every step",
                f"It was traced again in {step.graph_grew:,} of {step.count:,} calls.",
                "Pass tensors of fixed shapes, not Python numbers, and define it outside the loop.",
            )


def _one_task(report: Report, main: Breakdown) -> list[Finding]:
    working = {op.task for op in report.ops} | {op.task for op in main.ops}
    unused = [task.name for task in report.tasks if task.run != "script" and task.name in main.shares]
    unused = [task for task in unused if task not in working]
    if len(working) != 1 or not unused:
        return []
    (task,) = working
    return [
        Finding(
            "one_task",
            f"All ops ran on {task}",
            f"In {plural(main.calls, 'traced call')} of {shorten(main.step)}, none ran on "
            f"{listing(list(map(short_name, unused)), 4)}.",
            f"Place work with tf.device('{unused[0]}'), or use fewer tasks.",
        )
    ]


def _late_task(main: Breakdown) -> Iterator[Finding]:
    for task, share in main.lateness.items():
        if main.is_warm and share >= 0.3 and share * main.mean_ms >= 5:
            yield Finding(
                "straggler",
                f"{task} keeps the others waiting for {share:.0%} of the step",
                f"It reaches the collectives {duration(share * main.mean_ms)} after its peers, and "
                f"computes for {main.shares[task].compute:.0%} of the step.",
                "Give it no more data or Python work than the others, and see what else runs on its host.",
            )


def _busy_task(main: Breakdown) -> Iterator[Finding]:
    ranked = sorted(main.shares, key=lambda task: -main.shares[task].compute)
    if len(ranked) < 2 or not main.is_warm:
        return
    first, second = (main.shares[task].compute for task in ranked[:2])
    has_peers = any(op.task != ranked[0] for op in main.ops)
    if has_peers and first >= 0.5 and first >= 3 * second:
        op = next(op for op in main.ops if op.task == ranked[0])
        yield Finding(
            "busy_task",
            f"{ranked[0]} computes for {first:.0%} of the step while the others wait",
            f"The next busiest, {short_name(ranked[1])}, computes for {second:.0%}. Its largest op is "
            f"{shorten(op.name)} ({op.type}), at {duration(op.ms_per_step)} a step.",
            "Move some of its work to other tasks, or give it more `threads`.",
        )


def _large_transfers(main: Breakdown) -> Iterator[Finding]:
    rings = {each.tensor for sample in main.samples for each in sample.transfers if each.key == "collective"}
    for row in main.transfers[: 1 if rings else 2] if main.is_warm else ():
        share, count = row.ms_per_step / main.mean_ms, row.bytes_per_step or 0
        if (count >= _LARGE_BYTES and share >= 0.4) or (count >= 8 * _LARGE_BYTES and share >= 0.15):
            yield Finding(
                "large_transfer",
                f"{size(count)} crosses from {row.source} to {row.destination} every step",
                f"That takes {duration(row.ms_per_step)}, {share:.0%} of the step. The largest tensor is "
                f"{shorten(row.largest)}.",
                "Use a larger batch for each all-reduce."
                if row.largest in rings
                else "Put the op that uses it on the task that has it, or reduce it before it is sent.",
            )


def _overhead(report: Report, main: Breakdown) -> Iterator[Finding]:
    step = next((step for step in report.steps if step.name == main.step), None)
    is_whole = all(task.compute_ms is not None for task in report.tasks) and not main.typical.truncated
    if not (step and step.p50_ms and step.count >= 10 and main.is_warm and is_whole):
        return
    # Against the untraced median, because tracing itself adds round trips.
    evidence = (
        f"{shorten(step.name)} takes {duration(step.p50_ms)}, "
        f"and tasks compute for {duration(main.computing_ms)} of it."
    )
    moved = sum(row.bytes_per_step or 0 for row in main.transfers)
    is_remote = any(op.task != main.typical.owner for op in main.ops)
    if (
        step.p50_ms < _SMALL_STEP_MS
        and main.computing_ms < step.p50_ms / 4
        and moved < _LARGE_BYTES
        and is_remote
    ):
        advice = "Do more in each call: a larger batch, or several steps in one tf.while_loop."
        yield Finding("small_steps", "Steps are so small that round trips dominate", evidence, advice)
    elif (
        step.p50_ms >= _SMALL_STEP_MS and main.busy_ms < step.p50_ms / 5 and max(main.lateness.values()) < 0.3
    ):
        advice = "The rest is Python, feeds and fetches. Keep data on the tasks, and use tf.function."
        yield Finding("outside_ops", "Most of the step passes outside TensorFlow's ops", evidence, advice)
