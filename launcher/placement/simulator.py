"""How long a step would take, given a task for each unit of the graph. Pure and deterministic."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.records.placement import Node

Assignment = Sequence[int]  # a task for each unit


class Wire(NamedTuple):
    """The costs of sending from one task to another, in microseconds."""

    latency: float
    per_byte: float  # in which nothing else crosses
    cpu: float  # at each end
    cpu_per_byte: float


@dataclass
class Cluster:
    """The tasks, by index. The last is the coordinator, which has the last unit and no other."""

    speeds: list[float]
    pools: list[int]  # Tasks that share their cores have the same pool.
    lanes: list[int]  # by pool: how many ops run at once at full speed
    wires: list[list[Wire]]
    limits: list[float]  # of memory, in bytes
    crowding: float = 1  # Cores that work at once share caches and memory, and each is this much slower.

    @property
    def servers(self) -> int:
        return len(self.speeds) - 1


@dataclass
class Workload:
    """Ops gathered into pieces: those of one unit that need not wait for another unit in between."""

    memory: list[float]  # by unit
    units: list[int] = field(default_factory=list)  # by piece, as all below
    work: list[float] = field(default_factory=list)
    outputs: list[list[tuple[int, list[int]]]] = field(default_factory=list)  # bytes, and who waits for them
    waits: list[int] = field(default_factory=list)

    @functools.cached_property
    def work_by_unit(self) -> list[float]:
        found = [0.0] * len(self.memory)
        for unit, micros in zip(self.units, self.work, strict=True):
            found[unit] += micros
        return found

    @property
    def size(self) -> int:
        return len(self.units) + sum(self.waits)


class Forecast(NamedTuple):
    step_us: float
    busy_us: list[float]  # by task
    sent_bytes: int


def workload(
    nodes: Sequence[Node], costs: Sequence[float], units: Sequence[int], memory: list[float]
) -> Workload:
    """Merges ops into pieces. One ends where a result leaves its unit, so that the other unit can start."""
    given = [
        [
            (at, output)
            for at, output in (*node.inputs, *((at, -1) for at in node.after))
            if _is_sent(nodes[at])
        ]
        for node in nodes
    ]
    exporters = {at for user, inputs in enumerate(given) for at, _ in inputs if units[at] != units[user]}
    levels: list[int] = []
    sources: list[int] = []  # the latest result that has left its unit, of those that an op waits for
    for inputs in given:
        sources.append(max((at if at in exporters else sources[at] for at, _ in inputs), default=-1))
        levels.append(max((levels[at] + (at in exporters) for at, _ in inputs), default=0))
    # Within a level, an op goes with the first result that leaves and needs it.
    goals = [at if at in exporters else len(nodes) for at in range(len(nodes))]
    for user in reversed(range(len(nodes))):
        for at, _ in given[user]:
            if levels[at] == levels[user]:
                goals[at] = min(goals[at], goals[user])
    places: dict[tuple[int, int, int, int], int] = {}
    pieces = [
        places.setdefault(piece, len(places)) for piece in zip(units, levels, sources, goals, strict=True)
    ]
    found = Workload(
        memory, [piece[0] for piece in places], [0.0] * len(places), [[] for _ in places], [0] * len(places)
    )
    waiting: dict[tuple[int, int, int], dict[int, None]] = {}
    for user, inputs in enumerate(given):
        found.work[pieces[user]] += costs[user]
        for at, output in inputs:
            if pieces[at] != pieces[user]:
                is_free = output < 0 or units[at] == units[user]
                tensor = (pieces[at], -1, -1) if is_free else (pieces[at], at, output)
                waiting.setdefault(tensor, {})[pieces[user]] = None
    for (piece, at, output), users in waiting.items():
        found.outputs[piece].append((nodes[at].sizes[output] if at >= 0 else -1, list(users)))
        for user in users:
            found.waits[user] += 1
    return found


def _is_sent(node: Node) -> bool:
    return node.role not in ("constant", "variable")


class _Pool:
    """Cores under processor sharing: all pieces that are ready advance at the same rate."""

    __slots__ = ("lanes", "running", "served", "stamp", "when")

    def __init__(self, lanes: int) -> None:
        self.lanes, self.when, self.served, self.stamp = lanes, 0.0, 0.0, 0
        self.running: list[tuple[float, int]] = []  # each with what will have been served when it ends

    def advance(self, now: float) -> None:
        if self.running:
            self.served += (now - self.when) * min(1, self.lanes / len(self.running))
        self.when, self.stamp = now, self.stamp + 1

    def next_end(self) -> float:
        return self.when + max(0, self.running[0][0] - self.served) * max(1, len(self.running) / self.lanes)


def simulate(load: Workload, cluster: Cluster, assignment: Assignment) -> Forecast:
    tasks, wires = [assignment[unit] for unit in load.units], cluster.wires
    work, sent = _with_sending(load, cluster, tasks)
    pools = list(map(_Pool, cluster.lanes))
    waits, ready, wire_free = list(load.waits), [0.0] * len(tasks), dict[tuple[int, int], float]()
    # A piece that becomes ready has no stamp. A piece's end is out of date unless it has its pool's.
    events, now = [(0.0, piece, 0) for piece, count in enumerate(waits) if not count], 0.0
    while events:
        when, piece, stamp = heapq.heappop(events)
        task = tasks[piece]
        pool = pools[cluster.pools[task]]
        if stamp and stamp != pool.stamp:
            continue
        pool.advance(now := when)
        if stamp:
            heapq.heappop(pool.running)
        else:
            heapq.heappush(pool.running, (pool.served + work[piece], piece))
        if pool.running:
            heapq.heappush(events, (pool.next_end(), pool.running[0][1], pool.stamp))
        for size, users in load.outputs[piece] if stamp else ():
            arrivals = {task: now}
            for user in users:
                if (there := tasks[user]) not in arrivals:
                    wire, crossed = wires[task][there], now
                    if size > 0 and wire.per_byte:
                        crossed = max(now, wire_free.get((task, there), 0)) + size * wire.per_byte
                        wire_free[task, there] = crossed
                    arrivals[there] = crossed + wire.latency
                ready[user] = max(ready[user], arrivals[there])
                waits[user] -= 1
                if not waits[user]:
                    heapq.heappush(events, (ready[user], user, 0))
    busy = [0.0] * len(cluster.speeds)
    for task, micros in zip(tasks, work, strict=True):
        busy[task] += micros
    return Forecast(now, busy, sent)


def _with_sending(load: Workload, cluster: Cluster, tasks: list[int]) -> tuple[list[float], int]:
    """Each piece's time, with the copying of what it sends and receives; and the bytes of that."""
    work, sent = [micros / cluster.speeds[task] for micros, task in zip(load.work, tasks, strict=True)], 0
    if cluster.crowding > 1:
        by_task = [0.0] * len(cluster.speeds)
        for task, micros in zip(tasks, work, strict=True):
            by_task[task] += micros
        in_company = min(1, sum(by_task) / (max(by_task) or 1) - 1)
        work = [micros * (1 + (cluster.crowding - 1) * in_company) for micros in work]
    for piece, outputs in enumerate(load.outputs):
        for size, users in outputs:
            if size >= 0:
                reached = {task := tasks[piece]}
                for user in users:
                    if (there := tasks[user]) not in reached:
                        reached.add(there)
                        wire = cluster.wires[task][there]
                        cpu, sent = wire.cpu + size * wire.cpu_per_byte, sent + size
                        work[piece] += cpu
                        work[user] += cpu
    return work, sent


def memory_by_task(load: Workload, cluster: Cluster, assignment: Assignment) -> list[float]:
    held = [0.0] * len(cluster.speeds)
    for size, task in zip(load.memory, assignment, strict=True):
        held[task] += size
    return held
