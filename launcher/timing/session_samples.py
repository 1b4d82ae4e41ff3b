"""Session traces to Samples."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from launcher.records.events import Graph, Op, Planned, Trace, Transfer
from launcher.timing.samples import Activity, Sample, shifted

_RECEIVING_NODE = re.compile(r"_S\d+$")
_CLOCK_SLACK_US = 1000
_one_copy_of = functools.lru_cache(maxsize=1000)(lambda tasks: tasks)


def edges(trace: Trace) -> dict[str, list[str]]:
    """The edges between the user's ops, through the nodes that TensorFlow adds to receive a tensor."""
    return {
        name: [each if each in trace.inputs else _RECEIVING_NODE.sub("", each) for each in names]
        for name, names in trace.inputs.items()
    }


def corrected_transfers(
    transfers: list[Transfer], ops: list[Op], offset_us: Callable[[str], int]
) -> list[Transfer]:
    corrected = [shifted(each, offset_us(each.destination)) for each in transfers]
    skewed = [
        at
        for at, each in enumerate(corrected)
        if abs(offset_us(each.source) - offset_us(each.destination)) > _CLOCK_SLACK_US
    ]
    made: dict[tuple[str, str], list[int]] = defaultdict(list)
    for op in ops if skewed else ():
        made[op.task, op.name].append(op.end)
    # TensorFlow takes the start from the sender's clock, so the producer's end has to stand in for it.
    for at in skewed:
        each = corrected[at]
        ends = (end for end in made[each.source, each.tensor] if end <= each.end)
        corrected[at] = replace(each, start=max(ends, default=each.start))
    return corrected


def of_trace(trace: Trace, graph: Graph | None, tasks: Sequence[Planned]) -> Sample:
    call, ops, transfers = trace.interval, trace.ops, trace.transfers
    for task in (task.name for task in tasks if task.run == "attached"):
        # Its clock could not be measured, but it did this work during the call.
        if own := [op for op in ops if op.task == task]:
            late_us, early_us = max(op.end for op in own) - call.end, min(op.start for op in own) - call.start
            if late_us > 0 or early_us < 0:
                offset_us = (late_us + early_us) // 2
                ops = [shifted(op, offset_us * (op.task == task)) for op in ops]
                transfers = [shifted(each, offset_us * (each.destination == task)) for each in transfers]
    servers = (task.name for task in tasks if task.run != "script")
    seen = _one_copy_of(frozenset({trace.task, *(op.task for op in ops), *servers}))
    sample = Sample(call.step, "session", trace.task, call.call, call.start, call.end, seen, trace.inputs)
    sample.graph, sample.is_warm = graph, call.is_warm
    sample.last_start, sample.truncated = call.start, trace.truncated
    sample.used_gpu = trace.used_gpu
    Activity(ops, transfers, lambda name, when: None).distribute([sample])
    return sample


def restore_lost_transfers(samples: list[Sample]) -> None:
    """TensorFlow turns its transfer log on without waiting, so early ones may be missing from a trace.

    Where a tensor was made on one task and used on another, another call of the step stands in.
    """
    known: dict[tuple[str, str], dict[tuple[str, str], Transfer]] = defaultdict(dict)
    for sample in samples:
        known[sample.owner, sample.step] |= {
            (each.destination, each.tensor): each for each in sample.transfers
        }
    for sample in samples:
        usual = known[sample.owner, sample.step]
        missing = set(usual) - {(each.destination, each.tensor) for each in sample.transfers}
        for task, tensor in sorted(missing):
            model = usual[task, tensor]
            made = [op.end for op in sample.ops if op.name == tensor and op.task == model.source]
            used = [
                op.start for op in sample.ops if op.task == task and tensor in sample.inputs.get(op.name, ())
            ]
            if used:
                start = (
                    min([*used, *made]) if made else max(sample.start, min(used) - model.end + model.start)
                )
                end = min(*used, start + model.end - model.start)
                sample.transfers.append(replace(model, start=start, end=end))
