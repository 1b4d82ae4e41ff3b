"""Where the time of a step went, averaged over its samples."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from launcher.records.events import LeadTime, Op, Transfer
from launcher.records.op_names import EAGER_COPY
from launcher.timing import lateness, split
from launcher.timing.critical_path import Path, critical_path
from launcher.timing.lateness import Lateness
from launcher.timing.layers import Layers
from launcher.timing.model import LayerRow, OpRow, PathRow, ScopeRow, TransferRow
from launcher.timing.samples import Sample
from launcher.timing.split import Split
from launcher.timing.stretches import covered
from launcher.timing.tally import Tally

_MOST_PATH_ROWS = 200
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


class Shares(NamedTuple):
    compute: float
    transfer: float  # only while the task does not compute


class Breakdown:
    def __init__(self, samples: Sequence[Sample], tally: Tally | None, peers: Set[str]) -> None:
        """Breaks down one step. Calls that warm up or were cut off count only if there are no others."""
        whole = [sample for sample in samples if not sample.truncated] or list(samples)
        warm = [sample for sample in whole if sample.is_warm] or whole
        self.samples = [sample for sample in warm if not sample.lacks_tasks] or warm
        self.step, self.is_warm = samples[0].step, self.samples[0].is_warm
        self.is_whole = self.is_warm and not (self.samples[0].truncated or self.samples[0].lacks_tasks)
        self.calls = sum(sample.calls for sample in self.samples)
        self.traced_ms = sum(sample.length for sample in self.samples) / self.calls / 1000
        self.typical = sorted(self.samples, key=lambda sample: sample.length)[(len(self.samples) - 1) // 2]
        self.tally = tally
        self._peers = peers if self.typical.source == "profiler" else set()
        is_comparable = self.is_whole and not any(
            each.calls > 1 or each.returned_early for each in self.samples
        )
        self.untraced = tally.untraced if tally and tally.knows_states and is_comparable else None
        self.mean_ms = (
            min(self.traced_ms, self.untraced.mean_ms or math.inf) if self.untraced else self.traced_ms
        )

    @property
    def call_site(self) -> str | None:
        """The user's line that first called the step."""
        return self.tally.source or None if self.tally else None

    @functools.cached_property
    def split(self) -> Split:
        """The split of a call, fitted to the untraced calls if there are any."""
        if not (times := self.untraced) or not times.total:
            return self._traced_split
        return self._traced_split.fitted(times.mean_ms, times.input / times.count / 1000)

    @functools.cached_property
    def scale(self) -> float:
        """The factor from the traced time of ops and transfers to their time in an untraced call."""
        traced, fitted = (each.compute + each.communication for each in (self._traced_split, self.split))
        return min(1, fitted / traced) if traced and self.mean_ms < self.traced_ms else 1

    @functools.cached_property
    def _traced_split(self) -> Split:
        return split.of_samples(self.samples, self._peers)

    @functools.cached_property
    def gap_split(self) -> Split | None:
        """The split of the gap until the next step. It tells eager ops and waits from Python."""
        gaps = [sample.gap for sample in self.samples if sample.gap and not sample.gap.lacks_tasks]
        return split.of_samples(gaps, self._peers) if gaps else None

    @functools.cached_property
    def layers(self) -> Layers:
        return Layers(self.typical.graph)

    @functools.cached_property
    def busy_ms(self) -> float:
        return sum(covered([*sample.ops, *sample.transfers]) for sample in self.samples) / self.calls / 1000

    @functools.cached_property
    def shares(self) -> dict[str, Shares]:
        watched: Counter[str] = Counter()
        computing: Counter[str] = Counter()
        busy: Counter[str] = Counter()
        for sample in self.samples:
            ops = grouped(sample.ops, lambda op: op.task)
            sent = grouped(sample.transfers, lambda transfer: transfer.source)
            received = grouped(sample.transfers, lambda transfer: transfer.destination)
            for task in sample.tasks:
                watched[task] += sample.length
                computing[task] += covered(ops[task])
                busy[task] += covered([*ops[task], *sent[task], *received[task]])
        scale = self.scale * self.traced_ms / self.mean_ms
        shares = {}
        for task, us in watched.items():
            micros = max(us / scale if scale else math.inf, busy[task])
            shares[task] = Shares(computing[task] / micros, (busy[task] - computing[task]) / micros)
        return shares

    @functools.cached_property
    def ops(self) -> list[OpRow]:
        counts = Counter((op.task, op.name, op.type) for sample in self.samples for op in sample.ops)
        rows = [
            OpRow(*key, self.step, counts[key], us / 1000, self._per_call_ms(us, key[0]))
            for key, us in self._time_by(lambda op: (op.task, op.name, op.type)).items()
        ]
        return sorted(rows, key=lambda row: -row.total_ms)

    def in_users_terms(self, row: OpRow) -> OpRow:
        part = self.layers.part(row.name)
        source = self.layers.source(row.name)
        if part and not source:  # A gradient's ops need not be named after any forward op.
            source = next((each.source for each in self.layer_rows if each.name == part.layer), None)
        return replace(row, source=source, layer=str(part) if part else None)

    @functools.cached_property
    def layer_rows(self) -> list[LayerRow]:
        """A row for each layer and task, the slowest first. The lead's peers are left out."""
        rows = {
            (name, task): LayerRow(name, task, 0, 0, 0, size)
            for (name, task), size in self.layers.parameter_bytes().items()
        }
        for (task, part), us in self._time_by(lambda op: (op.task, self.layers.part(op.name))).items():
            if part and task not in self._peers:
                row = rows.setdefault((part.layer, task), LayerRow(part.layer, task, 0, 0, 0, 0))
                setattr(row, f"{part.way}_ms", self._per_call_ms(us, task))
        sources: dict[str, str | None] = {}
        for op in self.ops:
            if (part := self.layers.part(op.name)) and part.way != "update" and not sources.get(part.layer):
                sources[part.layer] = self.layers.source(op.name)
        found = [replace(row, source=sources.get(row.name)) for row in rows.values()]
        found = [row for row in found if row.parameter_bytes or row.total_ms >= self.split.compute / 200]
        return sorted(found, key=lambda row: row.total_ms, reverse=True)

    def scopes(self) -> list[ScopeRow]:
        totals = self._time_by(lambda op: (op.task, _scope(op.name)))
        return [
            ScopeRow(task, scope, self._per_call_ms(us, task))
            for (task, scope), us in totals.most_common()
            if scope
        ]

    @functools.cached_property
    def transfers(self) -> list[TransferRow]:
        micros: Counter[tuple[str, str]] = Counter()
        for sample in self.samples:
            for pair, transfers in grouped(
                sample.transfers, lambda each: (each.source, each.destination)
            ).items():
                micros[pair] += covered(transfers)
        everything = [transfer for sample in self.samples for transfer in sample.transfers]
        rows = []
        for pair, transfers in grouped(everything, lambda each: (each.source, each.destination)).items():
            calls = min(map(self._calls_seen, pair))
            # With one size missing there is no total and no largest tensor, so the slowest is named.
            is_known = _are_sizes_known(transfers)
            named = max(transfers, key=lambda each: (is_known * (each.bytes or 0), each.end - each.start))
            size = round(sum(each.bytes or 0 for each in transfers) / calls) if is_known else None
            per_step = round(micros[pair] * self.scale / calls / 1000, 4), round(len(transfers) / calls, 2)
            rows.append(TransferRow(*pair, size, *per_step, named.tensor, named.bytes if is_known else None))
        return sorted(rows, key=lambda row: (-(row.bytes_per_step or 0), -row.ms_per_step))

    @functools.cached_property
    def path(self) -> Path:
        return critical_path(self.typical)

    def path_rows(self) -> list[PathRow]:
        """The critical path, in order. An op that a loop repeats has one row, with its total time."""
        micros: Counter[tuple[str, str, str]] = Counter()
        for link in self.path.links:
            key = (
                (link.task, link.name, link.type)
                if isinstance(link, Op)
                else (link.destination, link.tensor, "transfer")
            )
            micros[key] += link.end - link.start
        kept = dict(micros.most_common(_MOST_PATH_ROWS))
        return [PathRow(*key, round(us * self.scale / 1000, 4)) for key, us in micros.items() if key in kept]

    @functools.cached_property
    def lateness(self) -> dict[str, Lateness]:
        """Each task's lateness in an untraced call. All of tracing's overhead may have been that task's."""
        found, traced_ms = {}, self.cycle_ms + self.traced_ms - self.mean_ms
        plain = self.tally.lead_time if self.tally else LeadTime()
        for task, late in lateness.of_samples(self.samples).items():
            own_ms = max(0, late.own * traced_ms - (self.traced_ms - self.mean_ms))
            if plain.calls and task != self.typical.owner:  # The lead has timed its sums in every call.
                own_ms = min(own_ms, plain.sums / plain.calls / 1000)
            found[task] = late._replace(own=own_ms / self.cycle_ms)
        return found

    @property
    def cycle_ms(self) -> float:
        """What lateness is a share of: a call, and the gap after it if that has collectives."""
        gap = self.typical.gap
        return self.mean_ms + (gap.length / 1000 if gap and gap.barriers else 0)

    def stragglers(self) -> list[str]:
        """Tasks that hold up a fifth of the step, by coming late or by computing longer than their peers."""
        found = [task for task, late in self.lateness.items() if late.own >= 0.2]
        # With collectives, a task that computes longer and holds up the others is late as well.
        working = [
            task for task, shares in self.shares.items() if shares.compute and not self.typical.barriers
        ]
        for peers in grouped(working, lambda task: task.partition("/task:")[0]).values():
            for task in peers if len(peers) > 1 else ():
                own = self.shares[task].compute
                others = sorted(self.shares[peer].compute for peer in peers if peer != task)
                usual = others[len(others) * 3 // 4]
                if own >= 2 * usual and own - usual >= 0.2 and task not in found:
                    found.append(task)
        return found if self.is_warm else []

    def _per_call_ms(self, micros: int, task: str) -> float:
        return round(micros * self.scale / 1000 / self._calls_seen(task), 4)

    def _calls_seen(self, task: str) -> int:
        return self._calls_by_task[task] or self.calls

    @functools.cached_property
    def _calls_by_task(self) -> Counter[str]:
        return Counter(task for sample in self.samples for task in sample.tasks for _ in range(sample.calls))

    def _time_by(self, key: Callable[[Op], _Key]) -> Counter[_Key]:
        totals: Counter[_Key] = Counter()
        for sample in self.samples:
            for name, ops in grouped(sample.ops, key).items():
                totals[name] += covered(ops) if len(ops) > 1 else ops[0].end - ops[0].start
        return totals


def _are_sizes_known(transfers: list[Transfer]) -> bool:
    """Whether the known sizes add up to a fair total. A graph's tensor lacks one only if it is tiny."""
    sized = [each for each in transfers if each.bytes is not None]
    unsized = [each for each in transfers if each.bytes is None]
    if not sized or any(each.key == "collective" for each in unsized):
        return False
    return covered(each for each in unsized if each.tensor == EAGER_COPY) <= covered(sized)


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> defaultdict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@functools.lru_cache(maxsize=100_000)
def _scope(name: str) -> str:
    """The outermost scope that a user chose, with the one that TensorFlow puts round gradients."""
    scopes = [part for part in name.split("/")[:-1] if "PartitionedCall" not in part]
    return "/".join(scopes[: 2 if scopes and scopes[0].startswith("gradient") else 1])
