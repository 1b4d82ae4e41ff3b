"""Findings about the main step's trace."""

from collections.abc import Iterator, Mapping

from launcher.text import duration, listing, plural, short_name, shorten, size
from launcher.timing.breakdown import Breakdown
from launcher.timing.loop import CALLS_FOR_A_FINDING, Account
from launcher.timing.model import Finding, OpRow, Report

_LARGE_BYTES = 1_000_000
_SMALL_STEP_MS = 20
_PLACE = "`launch place SPEC JOB.py`"


def find(
    report: Report, account: Account, traced: Mapping[str, Breakdown], main: Breakdown, excused: str
) -> list[Finding]:
    """The main step's findings. Those that would only be consequences of another are left out."""
    if main.typical.truncated or main.typical.used_gpu:
        return []
    if found := [*_work_on_coordinator(report, main)]:
        return found
    found = [*_one_task(report, traced, main)] or [*_late_task(account, main, excused)]
    found = found or [*_busy_task(main, excused)]
    return found + (
        [*_communication_bound(account, main)] or [*_large_transfers(main), *_overhead(report, main)]
    )


def _one_task(report: Report, traced: Mapping[str, Breakdown], main: Breakdown) -> Iterator[Finding]:
    # A ClusterCoordinator chooses the workers, and the profiler leaves out their cheapest ops.
    if main.typical.source == "profiler" and main.tally and main.tally.thread != "main":
        return
    working: set[str] = set()
    for step in (step for step in traced.values() if step.is_warm or not main.is_warm):
        working |= {op.task for sample in step.samples for op in (*sample.ops, *sample.waits)}
    senders = {row.source for row in main.transfers}
    servers = [task.name for task in report.tasks if task.is_server and task.name in main.shares]
    if len(working) == 1 and (unused := [task for task in servers if task not in working | senders]):
        yield Finding(
            "one_task",
            f"All ops ran on {min(working)}",
            f"In {plural(main.calls, 'traced call')} of {shorten(main.step)}, none ran on "
            f"{listing(list(map(short_name, unused)), 4)}.",
            f"Let {_PLACE} spread it, place work with `tf.device('{unused[0]}')`, or use fewer tasks.",
            main.call_site,
        )


def _work_on_coordinator(report: Report, main: Breakdown) -> Iterator[Finding]:
    owner, servers = main.typical.owner, {task.name for task in report.tasks if task.is_server}
    placed = {row.name for row in main.layer_rows if row.task in servers and row.forward_ms}
    rows = [row for row in main.layer_rows if row.task == owner and row.name in placed]
    if not (main.is_warm and rows and owner in main.shares):
        return
    weights, share = sum(row.parameter_bytes for row in rows), main.shares[owner].compute
    backward, update = sum(row.backward_ms for row in rows), sum(row.update_ms for row in rows)
    of_all = share / (sum(each.compute for each in main.shares.values()) or 1)
    left = {
        "weights": weights and weights >= sum(row.parameter_bytes for row in main.layer_rows) / 2,
        "backward pass": backward > sum(row.backward_ms for row in main.layer_rows) / 2,
        "optimiser": update > sum(row.update_ms for row in main.layer_rows) / 2,
    }
    crossing = [row for row in main.transfers if owner in (row.source, row.destination)]
    moved = sum(row.bytes_per_step or 0 for row in crossing)
    if not any(left.values()) or (of_all < 0.2 and moved < _LARGE_BYTES):
        return
    cures = {
        "weights": "build each layer inside its `tf.device`",
        "backward pass": "use `tf.gradients` in the tf.function, since GradientTape keeps no devices",
        "optimiser": "give each task an optimiser of its own, built and applied inside its `tf.device`",
    }
    holds = f"holds {size(weights)} of their weights and " if weights else ""
    parts = [part for part, is_left in left.items() if is_left]
    yield Finding(
        "work_on_coordinator",
        f"The layers run on servers, but {owner} has their {' and '.join(', '.join(parts).rsplit(', ', 1))}",
        f"It {holds}computes for {share:.0%} of the step; {size(moved)} go to and from it every step.",
        f"{_PLACE} or `--placement` moves them. By hand: {'; '.join(cures[part] for part in parts)}.",
        main.call_site,
    )


def _communication_bound(account: Account, main: Breakdown) -> Iterator[Finding]:
    share = account.share("communication")
    moved = sum(row.bytes_per_step or 0 for row in main.transfers if row.source == main.typical.owner)
    # Some of a collective's time is hidden behind ops, and workers never arrive quite together.
    in_flight = max((row.ms_per_step for row in main.transfers), default=0) / main.mean_ms
    is_most = share >= 0.2 and (
        max(share, in_flight) >= 0.4 or account.share("communication", "peers") >= 0.5
    )
    if main.is_warm and main.typical.barriers and is_most and account.calls >= CALLS_FOR_A_FINDING:
        count = plural(len(main.typical.barriers), "collective")
        sent = f", sending {size(moved)} from each worker" if moved else ""
        yield Finding(
            "communication_bound",
            f"{account.shown('communication')} of the loop is spent in collectives",
            f"{shorten(main.step)} computes for {duration(main.split.compute)}, and spends another "
            f"{duration(main.split.communication)} in {count}{sent}.",
            "Do more for each exchange: use a larger batch. Fewer workers may be faster.",
            main.call_site,
        )


def _by_placing(main: Breakdown) -> str:
    return f", as {_PLACE} can" if main.typical.owner == "coordinator" else ""


def _described(op: OpRow) -> str:
    return f"{shorten(op.layer or op.name)} ({op.type})"


def _late_task(account: Account, main: Breakdown, excused: str) -> Iterator[Finding]:
    for task, (share, _) in main.lateness.items():
        if main.is_warm and share >= 0.3 and share * main.cycle_ms >= 5 and task != excused:
            yield Finding(
                "straggler",
                f"{task} keeps the others waiting for {share:.0%} of the step",
                f"It reaches the collectives {duration(share * main.cycle_ms)} after its peers, and "
                f"computes for {main.shares[task].compute:.0%} of the step.",
                "See what else runs on its host, or leave that host out."
                if task in account.book.workers
                else "Give it no more data or Python than the others, and see what else runs on its host.",
                main.call_site,
            )


def _busy_task(main: Breakdown, excused: str) -> Iterator[Finding]:
    ranked = sorted(main.shares, key=lambda task: -main.shares[task].compute)
    if len(ranked) < 2 or not main.is_warm or ranked[0] == excused:
        return
    first, second = (main.shares[task].compute for task in ranked[:2])
    has_peers = any(op.task != ranked[0] for op in main.ops)
    if has_peers and first >= 0.5 and first >= 3 * second:
        op = main.in_users_terms(next(op for op in main.ops if op.task == ranked[0]))
        yield Finding(
            "busy_task",
            f"{ranked[0]} computes for {first:.0%} of the step while the others wait",
            f"The next busiest, {short_name(ranked[1])}, computes for {second:.0%}. Its largest op is "
            f"{_described(op)}, at {duration(op.ms_per_step)} a step.",
            f"Move some of its work to other tasks{_by_placing(main)}, or give it more `threads`.",
            op.source or main.call_site,
        )


def _large_transfers(main: Breakdown) -> Iterator[Finding]:
    rings = {each.tensor for sample in main.samples for each in sample.transfers if each.key == "collective"}
    for row in main.transfers[: 1 if rings else 2] if main.is_warm else ():
        share, count = row.ms_per_step / main.mean_ms, row.bytes_per_step or 0
        if row.largest in rings:  # Sums travel while the backward pass goes on, and that part costs nothing.
            share = min(share, main.split.communication / sum(main.split))
        if (count >= _LARGE_BYTES and share >= 0.4) or (count >= 8 * _LARGE_BYTES and share >= 0.15):
            yield Finding(
                "large_transfer",
                f"{size(count)} crosses from {row.source} to {row.destination} every step",
                f"That takes {duration(share * main.mean_ms)}, {share:.0%} of the step. The largest tensor "
                f"is {shorten(row.largest)}, of {size(row.largest_bytes or 0)}.",
                "Use a larger batch for each all-reduce."
                if row.largest in rings
                else f"Put the op that uses it on the task that has it{_by_placing(main)}, "
                "or reduce it before it is sent.",
                main.layers.source(row.largest) or main.call_site,
            )


def _overhead(report: Report, main: Breakdown) -> Iterator[Finding]:
    step = next((step for step in report.steps if step.name == main.step), None)
    is_whole = all(task.compute_ms is not None for task in report.tasks) and main.is_whole
    if not (step and step.p50_ms and step.count >= 10 and main.is_warm and is_whole):
        return
    # Against the untraced median, because tracing itself adds round trips.
    parts = main.split.times(main.mean_ms / sum(main.split))
    waiting_ms = parts.input + parts.peers
    evidence = (
        f"{shorten(step.name)} takes {duration(step.p50_ms)}, "
        f"and tasks compute for {duration(parts.compute)} of it."
    )
    moved = sum(row.bytes_per_step or 0 for row in main.transfers)
    is_remote = any(op.task != main.typical.owner for op in main.ops)
    if (
        step.p50_ms < _SMALL_STEP_MS
        and parts.compute + waiting_ms < step.p50_ms / 4
        and moved < _LARGE_BYTES
        and is_remote
    ):
        advice = "Do more in each call: a larger batch, or several steps in one tf.while_loop."
        yield Finding(
            "small_steps", "Steps are so small that round trips dominate", evidence, advice, step.source
        )
    elif step.p50_ms >= _SMALL_STEP_MS and main.mean_ms - parts.overhead < step.p50_ms / 5:
        advice = "The rest is Python, feeds and fetches. Keep data on the tasks, and use tf.function."
        yield Finding(
            "outside_ops", "Most of the step passes outside TensorFlow's ops", evidence, advice, step.source
        )
