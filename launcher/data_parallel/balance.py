"""Splitting each batch by the workers' measured speeds. It changes nothing but the rounding."""

import collections
import itertools
import os
import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from launcher.collectives.group import Group

_LEAST_STEPS = 2  # between two measurements
_LEAST_S, _LEAST_S_BETWEEN_HOSTS = 0.05, 0.25  # likewise
_WARM_UP_STEPS = 3  # The lead alone traces, and takes a snapshot, during the first ones.
_MOST_SAMPLES = 1000  # Steps that sum on GPUs are never measured.
_LEAST_STEP_S = 0.005  # Below this, fixed costs outweigh the rows.
_LEAST_GAIN = 0.04  # of a step's time
_UNITS = 16  # The mean share, in units. Shares are whole units, so that the same shapes recur.
_FIRST_GUESS_S = 0.02  # for the cost of a new shape


class Timing(NamedTuple):
    """A worker's recent steps, without its waits for the others."""

    median_s: float
    rows: int  # of the median step
    longest_s: float


class Stopwatch:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._samples = collections.deque[tuple[float, int]](maxlen=_MOST_SAMPLES)
        self._last = 0.0, 0.0  # when the last step's computing began and ended

    def start(self) -> None:
        self._began, self._cpu_s = time.perf_counter(), time.process_time()
        self._waited_s = self._group.waited_s

    def stop(self, rows: int, preparing: tuple[float, float]) -> None:
        """Ends a step. `preparing` is when its rows were prepared, which may overlap the step before."""
        now = time.perf_counter()
        # Other ops may run while a sum waits, so the CPU time is a second lower bound.
        least_s = min(now - self._began, (time.process_time() - self._cpu_s) / self._cores)
        ended = max(now - (self._group.waited_s - self._waited_s), self._began + least_s)
        counted = max(0, min(preparing[1], self._last[1]) - max(preparing[0], self._last[0]))
        self._samples.append((ended - self._began + preparing[1] - preparing[0] - counted, rows))
        self._last = self._began, ended

    def all_gather(self) -> list[Timing]:
        """Each worker's Timing since the last call. All workers call it together."""
        (seconds, rows), longest_s = statistics.median_low(self._samples), max(self._samples)[0]
        self._samples.clear()
        table = self._group.all_gather_ints([int(seconds * 1e6) + 1, rows, int(longest_s * 1e6)]).tolist()
        return [Timing(median / 1e6, rows, longest / 1e6) for median, rows, longest in table]


class Balance:
    """Each worker's share of a batch. A share that is new to a worker costs new kernels, or a compilation.

    So the split moves to a new share only once the old one has wasted as much as the last such move cost.
    """

    def __init__(self, workers: int, spans_hosts: bool = False) -> None:
        self.workers, self._least_s = workers, _LEAST_S_BETWEEN_HOSTS if spans_hosts else _LEAST_S
        self._units = [_UNITS] * workers
        self._known = set(enumerate(self._units))
        self._steps, self._since = -_WARM_UP_STEPS, time.monotonic()
        self._wasted_s, self._move_s, self._is_move_new = 0.0, _FIRST_GUESS_S, False

    def bounds(self, total: int) -> list[tuple[int, int]]:
        return _bounds(self._units, total)

    def is_due(self) -> bool:
        """Whether to measure during the step that is about to begin."""
        self._steps += 1
        return self._steps >= _LEAST_STEPS and time.monotonic() - self._since >= self._least_s

    def observe(self, timings: Sequence[Timing]) -> None:
        steps, self._steps, self._since = max(self._steps, _LEAST_STEPS), 0, time.monotonic()
        if self._is_move_new:
            self._is_move_new, self._move_s = False, max(each.longest_s - each.median_s for each in timings)
        speeds = [each.rows / each.median_s for each in timings]
        now_s = max(each.median_s for each in timings)
        units = [end - begin for begin, end in _bounds(speeds, _UNITS * self.workers)]
        row_count = sum(each.rows for each in timings)
        then = zip(_bounds(units, row_count), speeds, strict=True)
        gain_s = now_s - max((end - begin) / speed for (begin, end), speed in then)
        if now_s < _LEAST_STEP_S or gain_s < _LEAST_GAIN * now_s:
            self._wasted_s = 0
            return
        self._wasted_s += gain_s * steps
        is_new = not self._known.issuperset(enumerate(units))
        if not is_new or self._wasted_s >= self._move_s:
            self._known.update(enumerate(units))
            self._units, self._wasted_s, self._is_move_new = units, 0, is_new


def _bounds(weights: Sequence[float], total: int) -> list[tuple[int, int]]:
    """Each worker's first row, and the row after its last. All get at least one."""
    ends, whole = [0], sum(weights)
    for rank, weight in enumerate(itertools.accumulate(weights), 1):
        ends.append(min(max(ends[-1] + 1, round(total * weight / whole)), total - len(weights) + rank))
    return list(itertools.pairwise(ends))
