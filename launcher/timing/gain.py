"""How long one process, with one worker's cores, would take for a loop whose steps were shared."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from launcher.records.events import Op, Sharing
from launcher.records.op_names import SUM_NAME
from launcher.timing.breakdown import Breakdown, grouped
from launcher.timing.loop import Account
from launcher.timing.samples import Sample
from launcher.timing.stretches import Stretch, covered

Role = Literal["rows", "threaded", "update", "alone", "sums"]
_THREADED = re.compile("MatMul|Conv|Einsum")
_LEAST_THREADED_US = 1000  # More threads do little for a shorter op.
_PACKING = re.compile(rf"(?:^|/){SUM_NAME}/")


class Parts(NamedTuple):
    """Microseconds of one call of a shared step."""

    split: float  # all workers' parts together
    threaded: float  # of that, in ops that would use more cores
    repeated: float  # what every worker does alike, or the lead alone
    sums: float  # the lead's time in sums, with no op running beside them
    waiting: float  # for the last worker to reach a sum
    plumbing: float  # the lead's time around its graph, such as sending rows
    shared: float  # the lead's whole time for all of these


class Gain(NamedTuple):
    speedup: float
    with_all_cores: float  # the same figure for one process with the cores of all workers on the lead's host
    neighbours: int  # the number of workers on the lead's host
    parts: Parts  # of the main step
    outside_us: float  # for each call of a shared step: the script's Python, its input and other steps


def estimate(
    shared: Iterable[Sharing], account: Account, traced: Mapping[str, Breakdown], hosts: Mapping[str, str]
) -> Gain | None:
    """The gain from sharing. None unless the first step was traced; other untraced ones gain nothing."""
    found, all_calls = [], 0
    for sharing in shared:
        tally = account.steps.get(sharing.step)
        all_calls += (calls := tally.in_loop.count if tally else 0)
        if tally and (step := traced.get(sharing.step)) and (parts := _parts(sharing, step, hosts)):
            found.append((parts, calls, step))
        elif not found:
            return None
    main, _, step = found[0]
    neighbours = sum(hosts.get(task) == hosts.get(account.task) for task in _workers(step.typical))
    loop_us = sum(account.micros.values())
    outside_us = max(0, loop_us - sum(parts.shared * calls for parts, calls, _ in found))
    alone_us = outside_us + sum((parts.split + parts.repeated) * calls for parts, calls, _ in found)
    saved_us = sum(parts.threaded * calls for parts, calls, _ in found) * (1 - 1 / neighbours)
    return Gain(
        alone_us / loop_us, alone_us / (alone_us - saved_us), neighbours, main, outside_us / all_calls
    )


def _parts(sharing: Sharing, step: Breakdown, hosts: Mapping[str, str]) -> Parts | None:
    """A step's Parts, with their proportions from traces and their total from untraced calls."""
    plain = step.tally.lead_time if step.tally else None
    samples = [each for each in step.samples if len(_workers(each)) == sharing.workers and each.calls == 1]
    if not (plain and plain.calls and samples and step.is_whole) or step.typical.used_gpu:
        return None
    graph, sums, plumbing = (us / plain.calls for us in (plain.graph, plain.sums, plain.plumbing))
    calls = [_of_call(sample, step, sharing.shared_share, hosts) for sample in samples]
    traced = _Call(*map(statistics.mean, zip(*calls, strict=True)))
    # Ops may run beside a sum. Where input maps have moved, they run beside the lead's plumbing too.
    stalled = sums * (traced.sums + traced.waiting) / (traced.summing or 1)
    preparing = plumbing if any(sample.moved_maps for sample in samples) else 0
    scale = (graph + preparing - stalled) / traced.busy
    in_sums = stalled * traced.sums / ((traced.sums + traced.waiting) or 1)
    split, threaded, repeated = (us * scale for us in (traced.split, traced.threaded, traced.repeated))
    return Parts(
        split, threaded, repeated, in_sums, stalled - in_sums, plumbing - preparing, graph + plumbing
    )


class _Call(NamedTuple):
    """Microseconds of one traced call. The first five fields are those of Parts."""

    split: float
    threaded: float
    repeated: float
    sums: float
    waiting: float
    summing: float  # the lead's time with a sum under way
    busy: float  # the lead's time from its first op to its last, less `sums` and `waiting`


def _of_call(sample: Sample, step: Breakdown, shared_share: float, hosts: Mapping[str, str]) -> _Call:
    lead, workers = sample.owner, _workers(sample)
    ops, maps = (grouped(each, lambda op: op.task) for each in (sample.ops, sample.moved_maps))
    elsewhere = {op.name for op in sample.ops if op.task != lead}
    moving = grouped(sample.transfers, lambda each: each.destination)

    def role(op: Op) -> Role:
        if _PACKING.search(op.name):
            return "sums"
        if (part := step.layers.part(op.name)) and part.way == "update":
            return "update"
        if op.name not in elsewhere:
            return "alone"
        return "threaded" if _THREADED.search(op.type) and op.end - op.start >= _LEAST_THREADED_US else "rows"

    micros: Counter[Role] = Counter()
    for task in workers:
        stretches = [(op.start, op.end, role(op)) for op in ops[task]]
        stretches += [(op.start, op.end, "threaded") for op in maps[task]]
        # Within a host a sum is work for the same cores. Between hosts it is mostly waiting.
        local = (each for each in moving[task] if hosts.get(each.source) == hosts.get(task))
        micros.update(_time_by_role([*stretches, *((each.start, each.end, "sums") for each in local)]))

    working = [*ops[lead], *maps[lead]]
    late = [
        Op(lead, "", "", max(sample.start, each.arrivals[lead]), each.arrivals[each.last])
        for each in sample.barriers
        if lead in each.arrivals
    ]
    summing: list[Stretch] = [*moving[lead], *late]
    with_sums: list[Stretch] = [*working, *moving[lead]]
    with_waits = [*with_sums, *late]
    span = max(each.end for each in with_waits) - min(each.start for each in with_waits)
    between_ops = span - covered(with_waits)  # One process has as many ops to start.
    # The part of the batch's work that no rule splits is in every worker's time.
    copies = shared_share + (1 - shared_share) * len(workers)
    on_batch = (micros["rows"] + micros["threaded"]) / copies
    updating = micros["update"] / len(workers)
    return _Call(
        split=on_batch * shared_share,
        threaded=micros["threaded"] / copies * shared_share,
        repeated=on_batch * (1 - shared_share) + updating + micros["alone"] + between_ops,
        sums=covered(with_sums) - covered(working),
        waiting=covered(with_waits) - covered(with_sums),
        summing=covered(summing),
        busy=max(1, covered(working) + between_ops),
    )


def _workers(sample: Sample) -> set[str]:
    return {op.task for op in sample.ops}


def _time_by_role(stretches: Iterable[tuple[int, int, Role]]) -> dict[Role, float]:
    """The time of each role. Overlapping ops compete for cores, so they split each instant equally."""
    edges = sorted(edge for start, end, role in stretches for edge in ((start, 1, role), (end, -1, role)))
    running: Counter[Role] = Counter()
    micros: dict[Role, float] = dict.fromkeys((role for _, _, role in edges), 0)
    before = 0
    for when, change, role in edges:
        if when > before and (count := running.total()):
            for each, own in running.items():
                micros[each] += (when - before) * own / count
        running[role] += change
        before = when
    return micros
