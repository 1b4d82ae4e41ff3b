"""Where the time of a step went, averaged over its samples."""

import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from launcher.events import Op
from launcher.timing.critical_path import Path, critical_path
from launcher.timing.model import OpRow, PathRow, ScopeRow, TransferRow
from launcher.timing.samples import Sample
from launcher.timing.stretches import covered

_MOST_PATH_ROWS = 200
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


class Shares(NamedTuple):
    compute: float
    transfer: float  # with no compute beside it


class Breakdown:
    def __init__(self, samples: Sequence[Sample]) -> None:
        """Of one step. First calls and cut-off samples count only where there are no others."""
        whole = [sample for sample in samples if not sample.truncated] or list(samples)
        self.samples = [sample for sample in whole if sample.call > 1] or whole
        self.step, self.is_warm = samples[0].step, self.samples[0].call > 1
        self.calls = sum(sample.calls for sample in self.samples)
        self.mean_ms = sum(sample.length for sample in self.samples) / self.calls / 1000
        self.typical = sorted(self.samples, key=lambda sample: sample.length)[(len(self.samples) - 1) // 2]

    @functools.cached_property
    def computing_ms(self) -> float:
        """The time of a call in which any task computes."""
        return sum(covered(sample.ops) for sample in self.samples) / self.calls / 1000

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
        return {
            task: Shares(computing[task] / us, (busy[task] - computing[task]) / us)
            for task, us in watched.items()
        }

    @functools.cached_property
    def ops(self) -> list[OpRow]:
        counts = Counter((op.task, op.name, op.type) for sample in self.samples for op in sample.ops)
        rows = [
            OpRow(*key, self.step, counts[key], us / 1000, round(us / 1000 / self._calls_seen(key[0]), 4))
            for key, us in self._time_by(lambda op: (op.task, op.name, op.type)).items()
        ]
        return sorted(rows, key=lambda row: -row.total_ms)

    def scopes(self) -> list[ScopeRow]:
        totals = self._time_by(lambda op: (op.task, _scope(op.name)))
        return [
            ScopeRow(task, scope, round(us / 1000 / self._calls_seen(task), 4))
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
            sizes = [each.bytes for each in transfers if each.bytes is not None]
            largest = max(transfers, key=lambda each: (each.bytes or 0, each.end - each.start)).tensor
            size = round(sum(sizes) / calls) if sizes else None
            per_step = round(micros[pair] / calls / 1000, 4), round(len(transfers) / calls, 2)
            rows.append(TransferRow(*pair, size, *per_step, largest))
        return sorted(rows, key=lambda row: (-(row.bytes_per_step or 0), -row.ms_per_step))

    @functools.cached_property
    def path(self) -> Path:
        return critical_path(self.typical)

    def path_rows(self) -> list[PathRow]:
        """In order. What a loop repeats stands once, with its whole time."""
        micros: Counter[tuple[str, str, str]] = Counter()
        for link in self.path.links:
            key = (
                (link.task, link.name, link.type)
                if isinstance(link, Op)
                else (link.destination, link.tensor, "transfer")
            )
            micros[key] += link.end - link.start
        kept = dict(micros.most_common(_MOST_PATH_ROWS))
        return [PathRow(*key, us / 1000) for key, us in micros.items() if key in kept]

    @functools.cached_property
    def lateness(self) -> dict[str, float]:
        """The share of a typical call for which each task keeps all the others waiting in collectives."""
        shares: dict[str, list[float]] = defaultdict(list)
        for sample in self.samples:
            waits = grouped(sample.meetings, lambda meeting: meeting.last)
            for task in sample.tasks:
                # From the last but one to arrive until the last, as stretches, since collectives overlap.
                gaps = [Op(task, "", "", *sorted(meeting.arrivals.values())[-2:]) for meeting in waits[task]]
                shares[task].append(min(1, covered(gaps) / sample.length))
        return {task: statistics.median(values) for task, values in shares.items()}

    def stragglers(self) -> list[str]:
        """Tasks that hold up a fifth of the step, by coming late or by computing longer than their peers."""
        found = [task for task, share in self.lateness.items() if share >= 0.2]
        working = [task for task, shares in self.shares.items() if shares.compute]
        for peers in grouped(working, lambda task: task.partition("/task:")[0]).values():
            for task in peers if len(peers) > 1 else ():
                own = self.shares[task].compute
                others = sorted(self.shares[peer].compute for peer in peers if peer != task)
                usual = others[len(others) * 3 // 4]
                if own >= 2 * usual and own - usual >= 0.2 and task not in found:
                    found.append(task)
        return found if self.is_warm else []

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
