"""The profiler's XSpace to a Profile."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from launcher.internals import table
from launcher.records.events import Op, Profile, Transfer
from launcher.records.op_names import EAGER_COPY, MOVED_MAP, MOVED_MAP_TYPE, SUM_EVENT, is_sum
from launcher.task.tracing.sampling import MAX_OPS
from launcher.task.tracing.step_stats import op_type, task_of
from launcher.timing.stretches import within

CLOCK_EVENT = "WallClock"
_OP = re.compile(r"([^\s:]+):(?!\d)(\w+)")  # A collective's waits are called `ReceiveValue:0` and the like.
_COMPILED_FUNCTION = re.compile(r"(__inference_(\S+)_\d+):\1")
_COMPILED = "XlaLaunch"
_STAGE, _PIPELINE_THREAD = "Iterator::", "tf_data_"
_NEXT_BATCH = re.compile(r"(IteratorGetNext\w*)Op::DoCompute")
_EAGER_OP, _EAGER_KERNEL = re.compile(r"EagerLocalExecute: ([A-Z]\w*)"), "EagerKernelExecute"
_NUMBERED = re.compile(r"(.*)/_(\d+)")
_ASYNC_START, _ASYNC_DONE = "ExecutorState::ProcessAsync::Start", "ExecutorState::ProcessAsync::Done"
_ALLOCATION, _NEXT_JOB = "MemoryAllocation", "ThreadpoolListener::StartRegion"
_RUNS_XLA = "CpuExecutable::ExecuteAsyncOnStream"
_SAME_STRETCH_US = 200
_MARKERS = _ASYNC_START, _ASYNC_DONE, _ALLOCATION, _NEXT_JOB, _RUNS_XLA


def to_profile(data: bytes, window: int, task: str, origin_ns: int, end_ns: int) -> Profile:
    """Parses a profile. The two times enclose it, for releases such as 2.16, whose profiles have none."""
    planes = {plane.name: plane for plane in table.XSPACE.get().FromString(data).planes}
    if environment := planes.get("Task Environment"):
        times = _stats(environment, environment)
        origin_ns, end_ns = times["profile_start_time"], times["profile_stop_time"]
    elif host := planes.get("/host:CPU"):
        origin_ns = max([origin_ns, *_earliest_origins(host)])
    profile = Profile(window, origin_ns // 1000, end_ns // 1000, [], [], [])
    gpus = [plane for name, plane in planes.items() if name.startswith("/device:GPU:")]
    profile.used_gpu = any(line.events for plane in gpus for line in plane.lines)
    if host := planes.get("/host:CPU"):
        profile.stages = _stages(host)
        _read_plane(host, origin_ns, task, profile)
        profile.ops += _eager_ops(host, origin_ns, task, profile.ops)
        profile.ops += _moved_maps(host, origin_ns, task)
        _size_sums(host, origin_ns, profile.ops)
    profile.ops.sort(key=lambda op: op.start)
    profile.truncated = len(profile.ops) > MAX_OPS
    if profile.truncated:
        profile.end = profile.ops[MAX_OPS].start
        del profile.ops[MAX_OPS:]
    return profile


def _earliest_origins(plane: Any) -> Iterator[int]:
    """Lower bounds on when the profile began. Each clock event began after the time that it carries."""
    keys = {key for key, each in plane.event_metadata.items() if each.name == CLOCK_EVENT}
    for line in plane.lines:
        for event in (event for event in line.events if event.metadata_id in keys):
            yield int(_stats(plane, event)["ns"]) - line.timestamp_ns - event.offset_ps // 1000


def _read_plane(plane: Any, origin_ns: int, task: str, profile: Profile) -> None:
    names = {key: metadata.name for key, metadata in plane.event_metadata.items()}
    ops = {key: op for key, name in names.items() if MOVED_MAP not in name and (op := _name_and_type(name))}
    wanted = {key for key, name in names.items() if name in _MARKERS} | set(ops)
    compiled: list[tuple[tuple[str, int], int]] = []
    returns: dict[tuple[str, int], list[int]] = defaultdict(list)
    asked: dict[tuple[str, int], int] = {}
    arrivals: list[tuple[tuple[str, int], int, int | None]] = []
    for line in plane.lines:
        line_ns = origin_ns + line.timestamp_ns
        allocated = calling = None
        is_pipeline = line.name.startswith(_PIPELINE_THREAD)  # Its ops are not the step's.
        for event in line.events:
            if (key := event.metadata_id) not in wanted:
                continue
            start = (line_ns + event.offset_ps // 1000) // 1000
            if key in ops:
                if is_pipeline and not ops[key][1].startswith("IteratorGetNext"):
                    continue
                _add_op(plane, event, Op(task, *ops[key], start, start + event.duration_ps // 10**6), profile)
            elif names[key] == _NEXT_JOB:
                allocated = calling = None
            elif names[key] == _ALLOCATION:
                allocated = event
            elif names[key] == _RUNS_XLA:
                compiled += [calling] if calling else []
                calling = None
            elif str((stats := _stats(plane, event)).get("kernel_type")).endswith("PartitionedCall"):
                # A call has no event of its own. It is an op if XLA ran it; otherwise its ops are listed.
                call = stats["name"], stats.get("step_id", 0)
                calling = (call, start) if names[key] == _ASYNC_START else None
                returns[call] += [] if calling else [start]
            elif stats.get("kernel_type") == "_Recv":
                receive = stats["name"], stats.get("step_id", 0)
                if names[key] == _ASYNC_START:
                    asked[receive] = start
                else:
                    # The thread that completes a receive has just allocated the tensor, unless it is tiny.
                    size = _stats(plane, allocated).get("requested_bytes") if allocated else None
                    arrivals.append((receive, start, size))
    for ends in returns.values():
        ends.sort()
    for call, start in compiled:
        if (index := bisect.bisect_left(returns[call], start)) < len(returns[call]):
            profile.ops.append(Op(task, call[0], _COMPILED, start, returns[call][index]))
    for receive, end, size in arrivals:
        if numbered := _NUMBERED.fullmatch(receive[0]):
            # TensorFlow numbers the two ends of an edge in turn: a/_1 sends, and a/_2 receives.
            key = f"{numbered[1]}/_{int(numbered[2]) - 1}"
            start = min(end, asked.get(receive, profile.start))
            profile.receives.append(Transfer("", task, numbered[1], start, end, size, key))


def _eager_ops(plane: Any, origin_ns: int, task: str, known: list[Op]) -> Iterator[Op]:
    """Finds eager ops from the events of their calls, since most of them leave no event of their own."""
    names = {key: each.name for key, each in plane.event_metadata.items()}
    kinds = {key: match[1] for key, name in names.items() if (match := _EAGER_OP.fullmatch(name))}
    known = sorted(known, key=lambda op: op.start) if kinds else []
    for line in plane.lines if kinds else ():
        kind, until_ps = "", 0
        for event in line.events:
            if event.metadata_id in kinds:
                kind, until_ps = kinds[event.metadata_id], event.offset_ps + event.duration_ps
            elif event.offset_ps < until_ps and names[event.metadata_id] == _EAGER_KERNEL:
                start = _start_us(origin_ns, line, event)
                end, until_ps = start + event.duration_ps // 10**6, 0
                if all(op.type != kind for op in within(known, start, end + 1)):
                    yield Op(task, kind, kind, start, end)


def _size_sums(plane: Any, origin_ns: int, ops: list[Op]) -> None:
    """Gives each sum the size from its callback's event. A process makes one sum at a time."""
    keys = {key for key, each in plane.event_metadata.items() if each.name == SUM_EVENT}
    sums = sorted((op for op in ops if is_sum(op.name)), key=lambda op: op.start) if keys else []
    for line in plane.lines if sums else ():
        for event in (event for event in line.events if event.metadata_id in keys):
            start = _start_us(origin_ns, line, event)
            if (at := bisect.bisect(sums, start, key=lambda op: op.start)) and start <= sums[at - 1].end:
                sums[at - 1].bytes = _stats(plane, event)["bytes"]


def _moved_maps(plane: Any, origin_ns: int, task: str) -> list[Op]:
    """The stretches in which a worker runs the input's maps. Their ops are too many to keep."""
    keys = {key for key, each in plane.event_metadata.items() if MOVED_MAP in each.name}
    times = sorted(
        (_start_us(origin_ns, line, event), event.duration_ps // 10**6)
        for line in (plane.lines if keys else ())
        for event in line.events
        if event.metadata_id in keys
    )
    stretches: list[Op] = []
    for start, micros in times:
        if stretches and start <= stretches[-1].end + _SAME_STRETCH_US:
            stretches[-1].end = max(stretches[-1].end, start + micros)
        else:
            stretches.append(Op(task, MOVED_MAP, MOVED_MAP_TYPE, start, start + micros))
    return stretches


def _stages(plane: Any) -> dict[str, int]:
    """Each tf.data stage's time, less that of the stages that it called in the same thread."""
    names = {key: each.name for key, each in plane.event_metadata.items() if each.name.startswith(_STAGE)}
    own_ps: dict[str, int] = defaultdict(int)
    for line in plane.lines if names else ():
        events = [event for event in line.events if event.metadata_id in names]
        callers: list[tuple[int, str]] = []
        for event in sorted(events, key=lambda event: (event.offset_ps, -event.duration_ps)):
            while callers and callers[-1][0] <= event.offset_ps:
                callers.pop()
            name = re.sub(r"^Iterator::(Root::)?|\[\d+\]", "", names[event.metadata_id])
            own_ps[name] += event.duration_ps
            if callers:
                own_ps[callers[-1][1]] -= event.duration_ps
            callers.append((event.offset_ps + event.duration_ps, name))
    return {name: ps // 10**6 for name, ps in own_ps.items()}


def _name_and_type(event_name: str) -> tuple[str, str] | None:
    if match := _COMPILED_FUNCTION.fullmatch(event_name):
        return match[2], _COMPILED
    if match := _NEXT_BATCH.fullmatch(event_name):  # The op itself has no event.
        return match[1], match[1]
    match = _OP.fullmatch(event_name)
    return (match[1], op_type(match[2])) if match and match[1] != "EagerService" else None


def _add_op(plane: Any, event: Any, op: Op, profile: Profile) -> None:
    if op.type not in ("_Send", "_Recv"):
        profile.ops.append(op)
        return
    stats = _stats(plane, event)
    if str(stats.get("key", "")).count(";") < 4:
        return
    source, _, destination, edge, *_ = stats["key"].split(";")
    # Which script is `localhost` is not known here, so it stays empty.
    ends = task_of(source, ""), task_of(destination, "")
    key = edge if op.name == op.type else op.name  # Eager copies have no name of their own.
    transfer = Transfer(*ends, stats.get("from", EAGER_COPY), op.start, op.end, None, key)
    (profile.sends if op.type == "_Send" else profile.receives).append(transfer)


def _start_us(origin_ns: int, line: Any, event: Any) -> int:
    return int(origin_ns + line.timestamp_ns + event.offset_ps // 1000) // 1000


def _stats(plane: Any, holder: Any) -> dict[str, Any]:
    values = {}
    for stat in holder.stats:
        if kind := stat.WhichOneof("value"):
            value = getattr(stat, kind)
            name = plane.stat_metadata[stat.metadata_id].name
            values[name] = plane.stat_metadata[value].name if kind == "ref_value" else value
    return values
