"""A measurement to the placements that are worth running. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.placement import costs, grouping, search, simulator
from launcher.placement.names import Names
from launcher.placement.scopes import Scope, Tree
from launcher.placement.simulator import Cluster, Workload
from launcher.records.placement import HOME, REST, Node, Placement

_ROUNDS = 3  # of splitting groups
_SPLITTING_PAYS = 0.97
_MOST_GROUPS = 400
_WORTH_TRYING = 1.08  # times the best prediction


@dataclass(frozen=True)
class Candidate:
    placement: Placement
    step_us: float
    busy_us: dict[str, float]
    memory: dict[str, float]
    sent_bytes: int
    overflow: float

    @property
    def is_split(self) -> bool:
        return len(set(self.placement.tasks.values())) > 1


@dataclass(frozen=True)
class _Grouped:
    scopes: list[Scope]
    names: list[str]  # of the units, but for the last, which is the coordinator's
    load: Workload


class Planner:
    def __init__(
        self, nodes: Sequence[Node], op_us: Sequence[float], cluster: Cluster, tasks: Sequence[str]
    ) -> None:
        """`nodes` have the tasks that they were measured on."""
        self._nodes, self._op_us, self.cluster, self._tasks = nodes, list(op_us), cluster, [*tasks, HOME]
        self._loose = grouping.unplaced(nodes)
        self._memory = costs.memory(nodes)
        self._tree = Tree(nodes, op_us)
        self._fixed_us = 0.0

    def calibrate(self, step_us: float, fixed_us: float) -> None:
        """Scale the ops, which tracing slowed, until the simulator gives the step as it was measured."""
        self._fixed_us = min(fixed_us, 0.9 * step_us)
        keys = grouping.keys(self._loose, Names(map(self._tree.name, self._coarsest())), False)
        pairs = [(key, node.task or HOME) for key, node in zip(keys, self._nodes, strict=True)]
        units = {pair: unit for unit, pair in enumerate(dict.fromkeys(pairs))}
        load = simulator.workload(self._nodes, self._op_us, [units[pair] for pair in pairs], [])
        assignment, low, high = [self._tasks.index(task) for _, task in units], 0.05, 20.0
        for _ in range(12):
            scale = (low * high) ** 0.5
            scaled = replace(load, work=[each * scale for each in load.work])
            is_slow = simulator.simulate(scaled, self.cluster, assignment).step_us > step_us - self._fixed_us
            low, high = (low, scale) if is_slow else (scale, high)
        self._op_us = [each * scale for each in self._op_us]

    def memory_as_measured(self) -> dict[str, float]:
        held = dict.fromkeys(self._tasks, 0.0)
        for node, size in zip(self._nodes, self._memory, strict=True):
            held[node.task or HOME] += size
        return held

    def on_one_task(self, task: str) -> Candidate:
        grouped = self._group(self._coarsest())
        assignment = (*[self._tasks.index(task)] * len(grouped.names), self.cluster.servers)
        return self._candidate(grouped, assignment)

    def fixed_share(self, candidate: Candidate) -> float:
        return self._fixed_us / candidate.step_us

    def best_gain(self, cluster: Cluster) -> float:
        """The best predicted speed-up over one task, on a cluster like this one."""
        grouped = self._group(self._coarsest())
        found = search.search(grouped.load, cluster, search.EFFORT / 8)
        alone = search.judge(grouped.load, cluster, (*[0] * len(grouped.names), cluster.servers))
        return alone.step_us / (min(each.step_us for each in found) or 1)

    def candidates(self, most: int) -> list[Candidate]:
        """The placements to try, the best first. One uses several tasks if any does, however slow."""
        grouped = chosen = self._group(self._coarsest())
        found = search.search(grouped.load, self.cluster)
        for _ in range(_ROUNDS):
            if not (finer := self._finer(grouped)):
                break
            grouped = self._group(finer)
            others = search.search(grouped.load, self.cluster, search.EFFORT / 2)
            is_faster = (
                others[0].overflow == found[0].overflow and others[0].score < _SPLITTING_PAYS * found[0].score
            )
            if is_faster or others[0].overflow < found[0].overflow or len(chosen.scopes) < 2:
                chosen, found = grouped, others
        kept: dict[frozenset[frozenset[int]], search.Found] = {}
        for each in found:
            is_close = each.overflow <= found[0].overflow and each.score <= _WORTH_TRYING * found[0].score
            parts = self._partition(chosen, each)
            if (is_close and len(kept) < most) or (len(parts) > 1 and all(len(other) < 2 for other in kept)):
                kept.setdefault(parts, each)
        return [self._shortened(chosen, each.assignment) for each in kept.values()]

    def _partition(self, grouped: _Grouped, found: search.Found) -> frozenset[frozenset[int]]:
        """A placement's partition of its heavy units. Those with the same one are not worth a run each."""
        work = grouped.load.work_by_unit
        least = 0.03 * sum(work)
        weighty = [unit for unit, size in enumerate(work[:-1]) if size > least] or [0]
        tasks = {found.assignment[unit] for unit in weighty}
        return frozenset(
            frozenset(unit for unit in weighty if found.assignment[unit] == task) for task in tasks
        )

    def _coarsest(self) -> list[Scope]:
        """The outermost scopes to place. One that holds the whole model is replaced by its parts."""
        tree, scopes = self._tree, self._tree.parts(self._tree.root)
        while whole := next((each for each in scopes if self._is_whole(each) and tree.parts(each)), None):
            scopes = [part for each in scopes for part in (tree.parts(each) if each is whole else [each])]
        return scopes

    def _is_whole(self, scope: Scope) -> bool:
        root = self._tree.root
        return scope.weights == root.weights > 0 or scope.cost > 0.9 * root.cost

    def _finer(self, grouped: _Grouped) -> list[Scope] | None:
        work, limit = grouped.load.work_by_unit, min(self.cluster.limits)
        units = {name: unit for unit, name in enumerate(grouped.names)}
        scopes: list[Scope] = []
        for scope in grouped.scopes:
            unit = units.get(self._tree.name(scope))
            is_large = unit is not None and (
                work[unit] > sum(work) / self.cluster.servers / 3 or grouped.load.memory[unit] > limit / 3
            )
            scopes += (is_large and self._tree.parts(scope)) or [scope]
        return scopes if scopes != grouped.scopes and len(scopes) <= _MOST_GROUPS else None

    def _group(self, scopes: list[Scope]) -> _Grouped:
        keys = grouping.keys(self._loose, Names(map(self._tree.name, scopes)), keeps_devices=False)
        is_weight = grouping.from_weights(self._nodes)
        in_order = (
            key
            for key, node, skip in zip(keys, self._nodes, is_weight, strict=True)
            if node.inputs and not skip
        )
        names = [name for name in dict.fromkeys([*in_order, *keys]) if name not in (REST, HOME)] + [REST]
        places = {name: unit for unit, name in enumerate([*names, HOME])}
        units, memory = [places[key] for key in keys], [0.0] * len(places)
        for unit, size in zip(units, self._memory, strict=True):
            memory[unit] += size
        return _Grouped(scopes, names, simulator.workload(self._nodes, self._op_us, units, memory))

    def _shortened(self, grouped: _Grouped, assignment: Sequence[int]) -> Candidate:
        """The candidate with the fewest names: a scope whose parts share a task is named as a whole."""
        by_name = dict(zip(grouped.names, assignment, strict=False))
        tasks = {scope: by_name.get(self._tree.name(scope), by_name[REST]) for scope in grouped.scopes}

        def joined(scope: Scope) -> dict[Scope, int]:
            if scope in tasks:
                return {scope: tasks[scope]}
            inner = {each: task for part in self._tree.parts(scope) for each, task in joined(part).items()}
            return {scope: min(inner.values())} if len(set(inner.values())) == 1 else inner

        kept = {each: task for scope in self._coarsest() for each, task in joined(scope).items()}
        by_name = {self._tree.name(scope): task for scope, task in kept.items()} | {REST: by_name[REST]}
        short = self._group(list(kept))
        return self._candidate(short, (*map(by_name.__getitem__, short.names), self.cluster.servers))

    def _candidate(self, grouped: _Grouped, assignment: tuple[int, ...]) -> Candidate:
        forecast = simulator.simulate(grouped.load, self.cluster, assignment)
        held = simulator.memory_by_task(grouped.load, self.cluster, assignment)
        tasks = {name: self._tasks[task] for name, task in zip(grouped.names, assignment, strict=False)}
        return Candidate(
            Placement(tasks if len(set(tasks.values())) > 1 else {REST: tasks[REST]}),
            forecast.step_us + self._fixed_us,
            dict(zip(self._tasks[:-1], forecast.busy_us, strict=False)),
            dict(zip(self._tasks[:-1], held, strict=False)),
            forecast.sent_bytes,
            search.judge(grouped.load, self.cluster, assignment).overflow,
        )
