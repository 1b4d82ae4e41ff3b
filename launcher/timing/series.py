"""Summaries of any number of values, in flat memory."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

_MOST_POINTS = 400


class Histogram:
    """Of whole numbers, kept to three digits."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, values: Sequence[int]) -> None:
        for value, count in Counter(values).items():
            self._counts[value if value < 1000 else round(value, 3 - len(str(value)))] += count

    def percentile(self, share: float) -> float | None:
        """Interpolated between neighbours, as NumPy does."""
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


class Thinned:
    """Every n-th point, and the last."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float | None]] = []
        self._stride, self._seen = 1, 0

    def add(self, when: float, value: float | None) -> None:
        if self._seen and (self._seen - 1) % self._stride:
            self.points.pop()
        self.points.append((when, value))
        self._seen += 1
        if len(self.points) > _MOST_POINTS and not (self._seen - 1) % self._stride:
            self.points, self._stride = self.points[::2], self._stride * 2
