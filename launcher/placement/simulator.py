"""How long a step would take, given a task for each unit of the graph. Pure and deterministic."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.placement.model import Node

Assignment = Sequence[int]  # a task for each unit


class Wire(NamedTuple):
    """From one task to another, in microseconds."""

    latency: float
    per_byte: float  # in which nothing else crosses
    cpu: float  # at each end
    cpu_per_byte: float


@dataclass
class Cluster:
    """Tasks by their places. The last is the coordinator, which has the last unit and no other."""

    speeds: list[float]
    pools: list[int]  # Tasks that share their cores have the same pool.
    lanes: list[int]  # by pool: how many ops run at once at full speed
    wires: list[list[Wire]]
    limits: list[float]  # of memory, in bytes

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
    """A piece ends where a result leaves its unit, so that the other unit can start on it."""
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
    for inputs in given:
        levels.append(max((levels[at] + (at in exporters) for at, _ in inputs), default=0))
    # Within a level, an op goes with the first result that leaves and needs it.
    goals = [at if at in exporters else len(nodes) for at in range(len(nodes))]
    for user in reversed(range(len(nodes))):
        for at, _ in given[user]:
            if levels[at] == levels[user]:
                goals[at] = min(goals[at], goals[user])
    places: dict[tuple[int, int, int], int] = {}
    pieces = [places.setdefault(piece, len(places)) for piece in zip(units, levels, goals, strict=True)]
    found = Workload(
        memory, [unit for unit, _, _ in places], [0.0] * len(places), [[] for _ in places], [0] * len(places)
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


def simulate(load: Workload, cluster: Cluster, assignment: Assignment) -> Forecast:
    """Each pool runs the pieces in the order in which they become ready."""
    tasks = [assignment[unit] for unit in load.units]
    free = [[0.0] * lanes for lanes in cluster.lanes]
    lanes_of, speeds, wires = [free[pool] for pool in cluster.pools], cluster.speeds, cluster.wires
    waits, ready, receiving = list(load.waits), [0.0] * len(tasks), [0.0] * len(tasks)
    busy, wire_free = [0.0] * len(speeds), dict[tuple[int, int], float]()
    queue = [(0.0, piece) for piece, count in enumerate(waits) if not count]
    last, sent = 0.0, 0
    while queue:
        began, piece = heapq.heappop(queue)
        task = tasks[piece]
        lanes = lanes_of[task]
        began = max(began, lanes[0])
        done = end = began + load.work[piece] / speeds[task] + receiving[piece]
        for size, users in load.outputs[piece]:
            arrivals = {task: done}
            for user in users:
                if (there := tasks[user]) not in arrivals:
                    latency, per_byte, cpu, cpu_per_byte = wires[task][there]
                    arrivals[there] = done + latency
                    if size >= 0:
                        cpu += size * cpu_per_byte
                        end, sent = end + cpu, sent + size
                        receiving[user] += cpu
                        crossed = wire_free[task, there] = (
                            max(end, wire_free.get((task, there), 0)) + size * per_byte
                        )
                        arrivals[there] = crossed + latency
                ready[user] = max(ready[user], arrivals[there])
                waits[user] -= 1
                if not waits[user]:
                    heapq.heappush(queue, (ready[user], user))
        heapq.heapreplace(lanes, end)
        busy[task] += end - began
        last = max(last, end)
    return Forecast(last, busy, sent)


def memory_by_task(load: Workload, cluster: Cluster, assignment: Assignment) -> list[float]:
    held = [0.0] * len(cluster.speeds)
    for size, task in zip(load.memory, assignment, strict=True):
        held[task] += size
    return held
