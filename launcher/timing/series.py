"""Summaries of any number of values, in flat memory."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

_MOST_POINTS = 400


class Histogram:
    """A histogram of whole numbers, rounded to three significant digits."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, values: Sequence[int]) -> None:
        for value, count in Counter(values).items():
            self._counts[value if value < 1000 else round(value, 3 - len(str(value)))] += count

    def __or__(self, other: "Histogram") -> "Histogram":
        both = Histogram()
        both._counts = self._counts + other._counts
        return both

    def at_least(self, least: int) -> tuple[int, int]:
        """How many values reach `least`, and their sum."""
        large = {value: count for value, count in self._counts.items() if value >= least}
        return sum(large.values()), sum(value * count for value, count in large.items())

    def percentile(self, share: float) -> float | None:
        """A percentile, interpolated between its neighbours as NumPy does."""
        if not self._counts:
            return None
        values = sorted(self._counts)
        ends = list(itertools.accumulate(self._counts[value] for value in values))
        rank, fraction = divmod(share * (ends[-1] - 1), 1)
        low, high = (values[bisect.bisect_right(ends, min(at, ends[-1] - 1))] for at in (rank, rank + 1))
        return low + (high - low) * fraction


class Means:
    """The mean of each stretch of values. The stretches double in length as they come."""

    def __init__(self) -> None:
        self._width = 1
        self._sums: list[float] = []
        self._in_last = 1

    def add(self, values: Sequence[int]) -> None:
        at = 0
        while at < len(values):
            if self._in_last == self._width:
                if len(self._sums) == _MOST_POINTS:
                    self._sums = [a + b for a, b in zip(self._sums[::2], self._sums[1::2], strict=True)]
                    self._width *= 2
                self._sums.append(0)
                self._in_last = 0
            taken = values[at : at + self._width - self._in_last]
            self._sums[-1] += sum(taken)
            self._in_last += len(taken)
            at += len(taken)

    def points(self) -> list[tuple[int, float]]:
        """Each stretch's first position, from 0, and its mean."""
        counts = [*[self._width] * (len(self._sums) - 1), self._in_last]
        return [(index * self._width, total / counts[index]) for index, total in enumerate(self._sums)]


class Point(NamedTuple):
    when: float
    step: int
    value: float | None  # None, NaN and infinity break the line


def is_number(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def downsample(points: Sequence[Point], stretches: int) -> list[Point]:
    """Keeps the first point, and of each stretch the lowest, the highest, the first break and the last."""
    width = max(1, math.ceil(len(points) / stretches))
    kept = {0} if points else set()
    for first in range(0, len(points), width):
        places = range(first, min(first + width, len(points)))
        numbers = {at: value for at in places if is_number(value := points[at].value)}
        kept |= {choose(numbers, key=numbers.__getitem__) for choose in (min, max) if numbers}
        kept |= {next((at for at in places if at not in numbers), places[-1]), places[-1]}
    return [points[at] for at in sorted(kept)]


class Thinned:
    """A downsampled series of any length. Its stretches double in length as points come."""

    def __init__(self) -> None:
        self._earlier: list[Point] = []
        self._stretches: list[list[Point]] = []
        self._width = self._in_last = 1

    def add(self, point: Point) -> None:
        if self._in_last == self._width:
            if len(self._stretches) == _MOST_POINTS // 2:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches = [downsample(one + other, 1) for one, other in pairs]
                self._width *= 2
            self._stretches.append([])
            self._in_last = 0
        self._in_last += 1
        self._stretches[-1].append(point)
        if len(self._stretches[-1]) > _MOST_POINTS:
            self._stretches[-1] = downsample(self._stretches[-1], 1)

    def cut(self, point: Point) -> None:
        """Adds a break in the line, which downsampling never moves. Both sides keep their end points."""
        self._earlier = [*self.points(), point]
        self._stretches, self._width, self._in_last = [], 1, 1

    def by_time(self) -> list[tuple[float, float | None]]:
        return [(point.when, point.value) for point in self.points()]

    def points(self) -> list[Point]:
        return self._earlier + [point for stretch in self._stretches for point in downsample(stretch, 1)]
