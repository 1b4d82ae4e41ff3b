"""TensorFlow's StepStats to a Trace."""

import functools
import re
from typing import Any

from launcher.records.events import Interval, Op, Trace, Transfer
from launcher.task.tracing.sampling import MAX_OPS
from launcher.text import task_name

_DEVICE = re.compile(r"/job:(\w+)(?:/replica:\d+)?/task:(\d+)")
_OP_LABEL = re.compile(r" = (\w+)\((.*)\)$")
_TRANSFER_LABEL = re.compile(r"\] (?:edge_\d+_)?(\S+) from (\S+) to (\S+)$")


@functools.cache
def task_of(device: str, own_task: str) -> str:
    """The task of a device name. A process that is not in the ClusterSpec calls itself `localhost`."""
    match = _DEVICE.search(device)
    return task_name(match[1], int(match[2])) if match and match[1] != "localhost" else own_task


def op_type(name: str) -> str:
    """The name that users know: oneDNN runs MatMul as _MklMatMul."""
    return re.sub(r"^_Mkl(Native)?", "", name)


def to_trace(stats: Any, interval: Interval, own_task: str) -> Trace:
    trace = Trace(interval, [], [], {})
    types: dict[str, str] = {}
    for device in stats.dev_stats:
        task = task_of(device.device, own_task)
        trace.used_gpu |= "gpu:" in device.device.lower() and any(
            node.node_name != "_SOURCE" for node in device.node_stats
        )
        trace.truncated |= len(device.node_stats) > MAX_OPS
        for node in device.node_stats[:MAX_OPS]:
            name, start = node.node_name, node.all_start_micros
            end = start + node.all_end_rel_micros
            if name == "RecvTensor" and (label := _TRANSFER_LABEL.search(node.timeline_label)):
                # The label rounds the size; the output has it exactly.
                size = sum(
                    out.tensor_description.allocation_description.requested_bytes for out in node.output
                )
                ends = task_of(label[2], own_task), task_of(label[3], own_task)
                trace.transfers.append(Transfer(*ends, label[1], start, end, size))
            elif name != "_SOURCE":
                if name not in types and (label := _OP_LABEL.search(node.timeline_label)):
                    types[name] = op_type(label[1])
                    trace.inputs[name] = [producer(text) for text in label[2].split(", ") if text]
                if name in types:
                    trace.ops.append(Op(task, name, types[name], start, end))
    return trace


def producer(input_name: str) -> str:
    """The op behind an input's name: `^a` and `a:1` both come from `a`."""
    return input_name.lstrip("^").partition(":")[0]
