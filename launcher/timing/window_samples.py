"""The profiles that the processes took in one window, to Samples."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set

from msgspec.structs import replace

from launcher.records.events import Graph, Interval, Op, Profile, Transfer
from launcher.records.op_names import as_built, is_sum
from launcher.timing.plumbing import Shared, users_ops
from launcher.timing.samples import Activity, Sample
from launcher.timing.stretches import within

NO_STEP = "(eager ops)"
_CLOCK_SLACK_US = 1000


class Window:
    def __init__(self, profiles: list[Profile], lead: str, graphs: Mapping[int, Graph]) -> None:
        self._profiles, self._lead, self._graphs = profiles, lead, graphs
        finished = [call for profile in profiles for call in profile.intervals]
        self._is_unfinished = not finished
        calls = finished or [call for profile in profiles for call in profile.unfinished]
        self._calls = sorted(calls, key=lambda call: call.start)
        self._graph_calls = [call for call in self._calls if call.graph in graphs]
        # Runs that were stored without Graph events have these instead.
        self._inputs = {name: names for profile in profiles for name, names in profile.inputs.items()}
        self._sizes = {name: size for profile in profiles for name, size in profile.sizes.items()}

    def samples(
        self, spans: Set[str], peers: Set[str], servers: Set[str], shared: Shared
    ) -> Iterator[Sample]:
        """The window's samples. `peers` have steps of their own, or their share of the lead's."""
        ops = [op for profile in self._profiles for op in profile.ops]
        ops = users_ops(ops, self._calls, shared, self._inputs_at)
        activity = Activity(ops, list(self._paired()), self._size_of)
        if ops and not self._calls and any(profile.task == self._lead for profile in self._profiles):
            self._calls = [Interval(NO_STEP, 1, min(op.start for op in ops), max(op.end for op in ops))]
            self._is_unfinished = False
        remote = [op for op in activity.ops if op.task != self._lead and op.task not in peers]
        remote = sorted(
            (op for op in remote if op.name in self._inputs_at(op.start)), key=lambda op: op.start
        )
        starts = [call.start for call in self._calls]
        for name, samples in self._by_step().items():
            # A span's gap lasts until it comes again, and any other step's until the next that is no span.
            ending = (
                call
                for call in self._calls
                if (call.step == name if name in spans else call.step not in spans)
            )
            step_starts = [call.start for call in ending]
            for sample in samples:
                sample.lacks_tasks = not {*peers, *servers} <= sample.tasks
                if (following := bisect.bisect_left(step_starts, sample.end)) < len(step_starts):
                    gap = 0, sample.end, step_starts[following]
                    sample.gap = Sample(sample.step, "profiler", self._lead, *gap, sample.tasks, {})
                _await_remote_work(sample, starts, remote)
            activity.distribute(samples)
            activity.distribute([sample.gap for sample in samples if sample.gap])
            if (
                peers - shared.workers
                and len(samples) > 1
                and activity.barriers
                and samples[0].start == starts[0]
            ):
                samples[0].lacks_tasks = True  # The peers had begun it while the window opened.
            yield from samples

    def _by_step(self) -> dict[str, list[Sample]]:
        seen = frozenset(profile.task for profile in self._profiles)
        cut_off = min((profile.end for profile in self._profiles if profile.truncated), default=math.inf)
        stages: Counter[str] = Counter()
        for profile in self._profiles:
            stages.update(profile.stages)
        by_step: dict[str, list[Sample]] = defaultdict(list)
        warm = {call.step for call in self._calls if call.is_warm and call.end <= cut_off}
        for call in self._calls:
            samples, is_warm = by_step[call.step], call.is_warm
            if (samples and call.end > cut_off) or (call.is_warming and call.step in warm):
                continue
            # Overlapping calls cannot be told apart. First calls stay by themselves, since they warm up.
            if samples and call.start < samples[-1].end and samples[-1].is_warm:
                samples[-1].calls += 1
                samples[-1].end = max(call.end, samples[-1].end)
            else:
                graph = self._main_graph(call)
                inputs = graph.inputs if graph else self._inputs
                place = call.call, call.start, call.end
                samples.append(
                    Sample(call.step, "profiler", self._lead, *place, seen, inputs, graph, is_warm)
                )
            samples[-1].last_start, samples[-1].stages = call.start, stages
            samples[-1].truncated = call.end > cut_off or self._is_unfinished
            samples[-1].used_gpu = any(profile.used_gpu for profile in self._profiles)
        return by_step

    def _main_graph(self, call: Interval) -> Graph | None:
        """The graph that a call ran. For a span, it is that of the longest call inside it."""
        inside = [call] if call.graph else within(self._graph_calls, call.start, call.end)
        return self._graphs.get(max(inside, key=lambda each: each.end - each.start).graph) if inside else None

    def _graph_at(self, when: int) -> Graph | None:
        """The graph that ran at a time. Two functions may each have an op of the same name."""
        begun = bisect.bisect(self._graph_calls, when, key=lambda call: call.start)
        return self._graphs[self._graph_calls[begun - 1].graph] if begun else None

    def _inputs_at(self, when: int) -> dict[str, list[str]]:
        return graph.inputs if (graph := self._graph_at(when)) else self._inputs

    def _size_of(self, name: str, when: int) -> int | None:
        sizes = graph.sizes if (graph := self._graph_at(when)) else self._sizes
        inner = graph.inner_sums if graph and is_sum(name) else sizes
        return sizes.get(name, inner.get(as_built(name)))

    def _paired(self) -> Iterator[Transfer]:
        """Pairs each receive with the last send before it. Each process records only its own end."""
        sends: dict[tuple[str, str], list[Transfer]] = defaultdict(list)
        for profile in self._profiles:
            for send in profile.sends:
                size, destination = self._size_of(send.tensor, send.start), send.destination or self._lead
                ends = replace(send, source=profile.task, destination=destination, bytes=size)
                sends[ends.key, destination].append(ends)
        for queue in sends.values():
            queue.sort(key=lambda send: send.start)
        for profile in self._profiles:
            for receive in sorted(profile.receives, key=lambda receive: receive.end):
                queue = sends[receive.key, profile.task]
                if position := bisect.bisect(
                    queue, receive.end + _CLOCK_SLACK_US, key=lambda send: send.start
                ):
                    # The slack is for clocks alone: a send that surely came first is preferred.
                    position = bisect.bisect(queue, receive.end, key=lambda send: send.start) or position
                    send = queue.pop(position - 1)
                    start = min(receive.end, max(send.start, receive.start))
                    yield replace(send, start=start, end=receive.end, bytes=receive.bytes or send.bytes)
        for queue in sends.values():
            yield from queue


def _await_remote_work(sample: Sample, starts: list[int], remote: list[Op]) -> None:
    """Extends a sample until its remote ops end, since a call on a remote device returns at once."""
    later = bisect.bisect(starts, sample.last_start)
    limit = starts[later] if later < len(starts) else math.inf
    end = int(min(limit, max((op.end for op in within(remote, sample.start, limit)), default=0)))
    if sample.calls == 1 and end > sample.end + sample.length + _CLOCK_SLACK_US:
        sample.end, sample.returned_early = end, True
