"""What one trial's events say, and the cluster that the simulator is to assume."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from launcher import plan
from launcher.placement.simulator import Cluster, Wire
from launcher.records.events import CallState, Event, Exited, Measured, Op, Steps, Usage
from launcher.records.placement import HOME, Link, Probe
from launcher.records.protocol import Hello
from launcher.spec import Spec
from launcher.timing.ledger import Ledger

_MOST_CPU_US_PER_BYTE = 5e-4  # for copying a tensor in or out; the rest of a link's time is the network's
_MOST_CROWDING = 1.3
_CLEARLY = 0.93


@dataclass(frozen=True)
class Timing:
    """A step's call and the gap after it, in microseconds."""

    calls: list[float]
    gap_us: float
    peak_bytes: dict[str, float]

    @property
    def step_us(self) -> float:
        return statistics.median(self.calls) + self.gap_us

    def is_clearly_below(self, other: "Timing") -> bool:
        slow_us = sorted(self.calls)[len(self.calls) * 3 // 4] + self.gap_us
        return self.step_us < _CLEARLY * other.step_us and slow_us < other.step_us


class Measurement:
    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self.result = next((each for each in events if isinstance(each, Measured)), None)

    def timing(self, step: str) -> Timing | None:
        """The timing of a step's later calls, since the first few still grow caches and pools."""
        calls, gaps = list[float](), list[int]()
        for batch in (each for each in self._events if isinstance(each, Steps)):
            for own in (each for each in batch.calls if each.name == step):
                calls += [
                    us
                    for us, state in zip(own.micros, own.all_states, strict=True)
                    if state == CallState.PLAIN
                ]
                gaps += [gap.python + gap.input for gap in own.gaps]
        peaks = {each.task: each.peak_rss_mb * 1e6 for each in self._events if isinstance(each, Exited)}
        return Timing(calls[len(calls) // 5 :], statistics.median(gaps or [0]), peaks) if calls else None

    def traced_calls(self, step: str) -> list[tuple[int, int, list[Op]]]:
        """The start, the end and the ops of each traced call of a step."""
        ledger = Ledger.of(self._events)
        samples = ledger.recordings.samples([task.planned for task in ledger.tasks.values()], set(), set())
        whole = [each for each in samples if each.step == step and not each.truncated]
        own = [each for each in whole if any(op.task != HOME for op in each.ops)]
        return [(each.start, each.end, each.ops) for each in [each for each in own if each.is_warm] or own]

    def idle_bytes(self) -> float:
        """What a server holds before it has any work: TensorFlow itself."""
        first: dict[str, float] = {}
        for usage in (each for each in self._events if isinstance(each, Usage)):
            first = {task: resident for task, (_, resident) in usage.tasks.items() if task != HOME} | first
        return min(first.values(), default=0) * 1e6


def cluster(spec: Spec, planned: Sequence[plan.Task], hosts: Mapping[str, Hello], probe: Probe) -> Cluster:
    """The cluster for the simulator. `planned` ends with the coordinator."""
    alike: dict[tuple[str, int | None], list[float]] = defaultdict(list)
    for task in planned[:-1]:  # Tasks that are alike differ only by noise.
        alike[task.machine, spec.cluster[task.job].threads].append(probe.speeds[task.name])
    speeds = [max(alike[task.machine, spec.cluster[task.job].threads]) for task in planned[:-1]]
    speeds = [1.0 if each > 0.85 * max(speeds) else each / max(speeds) for each in speeds]
    pools: dict[object, tuple[int, int]] = {}  # their places and lanes
    own = [pools.setdefault(key, (len(pools), lanes))[0] for key, lanes in _cores(spec, planned, hosts)]
    machines = {task.name: task.machine if task.job else HOME for task in planned}
    links = {frozenset(machines[end] for end in link.ends): link for link in probe.links}
    wires = [
        [_wire(links.get(frozenset((first, second))), probe.links) for second in machines.values()]
        for first in machines.values()
    ]
    limits = [spec.cluster[task.job].memory or float("inf") for task in planned[:-1]]
    # Where tasks share a pool, the simulator has them take turns already.
    crowding = min(_MOST_CROWDING, max(1, probe.crowding)) if len(pools) == len(planned) else 1
    lanes = [count for _, count in pools.values()]
    return Cluster([*speeds, 1], own, lanes, wires, [*limits, float("inf")], crowding)


def _cores(
    spec: Spec, planned: Sequence[plan.Task], hosts: Mapping[str, Hello]
) -> Iterable[tuple[object, int]]:
    """Each task's pool of cores and its lanes. Unless they are pinned, a host's tasks share one pool."""
    for task in planned[:-1]:
        if not (host := hosts.get(task.machine)) or task.run == "attached":
            yield task.machine, 1
            continue
        here = [each for each in planned if each.machine == task.machine]
        if cpus := plan.pinned(spec, here, host).get(task.name):
            yield (task.machine, *cpus), 1
        else:
            threads = spec.cluster[task.job].threads or plan.threads(spec, here, host.cores)
            yield task.machine, max(1, host.cores // threads)
    yield HOME, 1


def _wire(link: Link | None, all_links: Sequence[Link]) -> Wire:
    if not link:
        return Wire(0, 0, 0, 0)
    per_byte, cpu = link.us_per_mb / 1e6, min(each.busy_us for each in all_links)
    cpu_per_byte = min(_MOST_CPU_US_PER_BYTE, per_byte / 2)
    return Wire(max(0, link.hop_us - 2 * cpu), per_byte - 2 * cpu_per_byte, cpu, cpu_per_byte)
