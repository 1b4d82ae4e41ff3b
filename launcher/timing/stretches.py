"""Stretches of time that may overlap."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar


class Stretch(Protocol):
    start: int
    end: int


_Stretch = TypeVar("_Stretch", bound=Stretch)


def covered(stretches: Iterable[Stretch]) -> int:
    """The length of the stretches' union."""
    total, reached = 0.0, -math.inf
    for start, end in sorted((each.start, each.end) for each in stretches):
        if end > (begun := start if start > reached else reached):
            total, reached = total + (end - begun), end
    return int(total)


def within(by_start: list[_Stretch], since: float, until: float) -> list[_Stretch]:
    """The stretches that begin at `since` or later, and before `until`."""
    first, last = (bisect.bisect_left(by_start, at, key=lambda each: each.start) for at in (since, until))
    return by_start[first:last]


class Lanes:
    """Assigns stretches to lanes without overlap. In the order of their starts, they take the fewest."""

    def __init__(self) -> None:
        self._free_from: list[int] = []

    def take(self, start: int, end: int) -> int:
        lane = next((at for at, since in enumerate(self._free_from) if since <= start), len(self._free_from))
        self._free_from[lane : lane + 1] = [end]
        return lane


def lanes(stretches: Sequence[Stretch]) -> list[int]:
    track, chosen = Lanes(), [0] * len(stretches)
    for index in sorted(range(len(stretches)), key=lambda index: stretches[index].start):
        chosen[index] = track.take(stretches[index].start, stretches[index].end)
    return chosen
