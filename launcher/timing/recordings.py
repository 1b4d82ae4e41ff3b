"""A run's traces, kept small and with each host's clock corrected."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence, Set

from msgspec.structs import replace

from launcher.records.events import Graph, Planned, Profile, Trace
from launcher.timing import session_samples
from launcher.timing.plumbing import NOTHING_SHARED, Shared
from launcher.timing.samples import Sample, shifted
from launcher.timing.window_samples import Window

MOST_OPS = {"off": 0, "sample": 300_000, "all": 2_000_000}


class Recordings:
    def __init__(self) -> None:
        self.room = MOST_OPS["sample"]
        self.dropped = False
        self._traces: list[tuple[int, Trace]] = []
        self._windows: dict[tuple[int, int], list[Profile]] = defaultdict(list)
        self._graphs: dict[tuple[int, str], dict[int, Graph]] = defaultdict(dict)
        self._edges: dict[tuple[str, str], dict[str, list[str]]] = {}

    def describe(self, graph: Graph, attempt: int) -> None:
        if self.room > 0:
            self.room -= len(graph.inputs)
            self._graphs[attempt, graph.task][graph.number] = graph

    def add(self, event: Trace | Profile, attempt: int, offset_us: Callable[[str], int]) -> None:
        """Keeps a trace. Its times are corrected now, with the clock offsets of its own time."""
        window = (attempt, event.window) if isinstance(event, Profile) else None
        if self.room <= 0 and window not in self._windows:
            self.dropped = True
            return
        self.room -= len(event.ops) + 1
        own_us = offset_us(event.task)
        for op in event.ops:
            op.task, op.name, op.type = sys.intern(op.task), sys.intern(op.name), sys.intern(op.type)
        for each in event.transfers if isinstance(event, Trace) else (*event.sends, *event.receives):
            each.source, each.destination = sys.intern(each.source), sys.intern(each.destination)
            each.tensor, each.key = sys.intern(each.tensor), sys.intern(each.key)
        ops = [shifted(op, offset_us(op.task)) for op in event.ops]
        if isinstance(event, Trace):
            key, edges = (event.task, event.interval.step), session_samples.edges(event)
            if edges != self._edges.get(key):
                self._edges[key] = edges
            trace = replace(event, ops=ops, inputs=self._edges[key], interval=shifted(event.interval, own_us))
            trace.transfers = session_samples.corrected_transfers(event.transfers, ops, offset_us)
            self._traces.append((attempt, trace))
        else:
            self._windows[attempt, event.window].append(
                replace(
                    event,
                    end=event.end - own_us,
                    ops=ops,
                    sends=[shifted(each, own_us) for each in event.sends],
                    receives=[shifted(each, own_us) for each in event.receives],
                    intervals=[shifted(each, own_us) for each in event.intervals],
                    unfinished=[shifted(each, own_us) for each in event.unfinished],
                )
            )

    def samples(
        self, tasks: Sequence[Planned], spans: Set[str], peers: Set[str], shared: Shared = NOTHING_SHARED
    ) -> list[Sample]:
        found = [
            session_samples.of_trace(
                trace, self._graphs[attempt, trace.task].get(trace.interval.graph), tasks
            )
            for attempt, trace in self._traces
        ]
        session_samples.restore_lost_transfers(found)
        lead = next((task.name for task in tasks if task.lead), "")
        servers = {task.name for task in tasks if task.run != "script"}
        for (attempt, _), profiles in self._windows.items():
            window = Window(profiles, lead, self._graphs[attempt, lead])
            found += window.samples(spans, peers, servers, shared)
        return sorted(found, key=lambda sample: sample.start)
