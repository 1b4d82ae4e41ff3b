"""The best tasks for the units, by the simulator. Effort is counted, so it is deterministic."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from launcher.placement.simulator import Cluster, Workload, memory_by_task, simulate

EFFORT = 4_000_000  # pieces and edges that may be simulated, which takes some seconds
_LEAST_TRIES, _MOST_TRIES = 20, 3000
_KICKS = 12
# Of placements that are as fast, the one that sends less is the safer guess.
_US_PER_BYTE_SENT = 1e-5


class Found(NamedTuple):
    overflow: float  # bytes beyond the limits
    score: float
    step_us: float
    assignment: tuple[int, ...]


def search(load: Workload, cluster: Cluster, effort: float = EFFORT) -> list[Found]:
    """All the assignments that were tried, the best first."""
    return _Search(load, cluster, effort).run()


def judge(load: Workload, cluster: Cluster, assignment: tuple[int, ...]) -> Found:
    forecast = simulate(load, cluster, assignment)
    held = memory_by_task(load, cluster, assignment)
    overflow = (
        sum(max(0.0, size - limit) ** 2 for size, limit in zip(held, cluster.limits, strict=True)) ** 0.5
    )
    return Found(
        overflow, forecast.step_us + forecast.sent_bytes * _US_PER_BYTE_SENT, forecast.step_us, assignment
    )


class _Search:
    def __init__(self, load: Workload, cluster: Cluster, effort: float) -> None:
        self._load, self._cluster, self._count = load, cluster, len(load.memory) - 1
        self._tries = min(_MOST_TRIES, max(_LEAST_TRIES, effort // max(1, load.size)))
        self._tried: dict[tuple[int, ...], Found] = {}
        self._work = load.work_by_unit
        self._sent: list[Counter[int]] = [Counter() for _ in self._work]  # microseconds, by the other unit
        wire = cluster.wires[0][min(1, cluster.servers - 1)]
        for unit, outputs in zip(load.units, load.outputs, strict=True):
            for size, users in outputs:
                for other in {load.units[user] for user in users if size >= 0} - {unit, self._count}:
                    cost = round(wire.cpu + size * (wire.cpu_per_byte + wire.per_byte))
                    self._sent[unit][other] += cost
                    self._sent[other][unit] += cost * (unit != self._count)

    def run(self) -> list[Found]:
        dice = random.Random(0)
        for start in sorted({self._judge(each) for each in self._starts()})[:3]:
            self._descend(start)
        for _ in range(_KICKS * (len(self._tried) < self._tries)):
            tasks = list(min(self._tried.values()).assignment[:-1])
            for unit in dice.sample(range(self._count), min(self._count, 3)):
                tasks[unit] = dice.randrange(self._cluster.servers)
            self._descend(self._judge(tasks))
        return sorted(self._tried.values())

    def _judge(self, tasks: list[int]) -> Found:
        if (assignment := (*tasks, self._cluster.servers)) not in self._tried:
            self._tried[assignment] = judge(self._load, self._cluster, assignment)
        return self._tried[assignment]

    def _starts(self) -> Iterator[list[int]]:
        cluster, units = self._cluster, range(self._count)
        fastest = sorted(range(cluster.servers), key=lambda task: -cluster.speeds[task])
        for used in sorted(
            {min(2**power, cluster.servers) for power in range(cluster.servers.bit_length() + 1)}
        ):
            tasks = fastest[:used]
            yield self._in_order(self._work, tasks)
            if used > 1:
                yield self._balanced(tasks)
        yield [unit % cluster.servers for unit in units]
        if any(limit < sum(self._load.memory) for limit in cluster.limits):
            yield self._in_order(self._load.memory, fastest)

    def _in_order(self, weights: list[float], tasks: list[int]) -> list[int]:
        """Cuts the units, in order, into one stretch of equal weight for each task."""
        found, before, total = [], 0.0, sum(weights[:-1]) or 1
        for weight in weights[:-1]:
            found.append(tasks[min(len(tasks) - 1, int((before + weight / 2) / total * len(tasks)))])
            before += weight
        return found

    def _balanced(self, tasks: list[int]) -> list[int]:
        """Assigns greedily, the heaviest unit first, each to the task where it fits and ends soonest."""
        cluster, chosen = self._cluster, dict[int, int]()
        busy, held = [0.0] * cluster.servers, [0.0] * cluster.servers
        for unit in sorted(range(self._count), key=lambda unit: -self._work[unit]):
            near: Counter[int] = Counter()
            for other, cost in self._sent[unit].items():
                near[chosen.get(other, -1)] += cost
            size, work = self._load.memory[unit], self._work[unit]
            _, _, task = min(
                (
                    max(0, held[task] + size - cluster.limits[task]),
                    busy[task] + work / cluster.speeds[task] - near[task],
                    task,
                )
                for task in tasks
            )
            chosen[unit] = task
            busy[task] += work / cluster.speeds[task]
            held[task] += size
        return [chosen[unit] for unit in range(self._count)]

    def _descend(self, best: Found) -> None:
        while True:
            for tasks in self._changes(best):
                if len(self._tried) >= self._tries:
                    return
                if (found := self._judge(tasks))[:2] < best[:2]:
                    best = found
                    break
            else:
                return

    def _changes(self, found: Found) -> Iterator[list[int]]:
        """An assignment's neighbours: moves and then swaps, first those that relieve the busiest task."""
        tasks, busy = list(found.assignment[:-1]), [0.0] * self._cluster.servers
        weights = self._load.memory if found.overflow else self._work
        for unit, task in enumerate(tasks):
            busy[task] += weights[unit]
        idlest = sorted(range(len(busy)), key=busy.__getitem__)
        gap = (max(busy) - min(busy)) / 2
        units = sorted(range(self._count), key=lambda unit: (-busy[tasks[unit]], abs(weights[unit] - gap)))
        for rank in range(len(idlest)):
            for unit in units:
                if idlest[rank] != tasks[unit]:
                    yield [*tasks[:unit], idlest[rank], *tasks[unit + 1 :]]
        for at, first in enumerate(units):
            for second in reversed(units[at + 1 :]):
                if tasks[first] != tasks[second]:
                    swapped = list(tasks)
                    swapped[first], swapped[second] = tasks[second], tasks[first]
                    yield swapped
