"""Stretches of time that may overlap."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class Stretch(Protocol):
    start: int
    end: int


def covered(stretches: Iterable[Stretch]) -> int:
    """The time in which at least one of them is under way."""
    total, reached = 0, None
    for start, end in sorted((each.start, each.end) for each in stretches):
        if reached is None or start > reached:
            reached = start
        if end > reached:
            total, reached = total + end - reached, end
    return total


def lanes(stretches: Sequence[Stretch]) -> list[int]:
    """A lane for each, such that no two in a lane overlap."""
    free_from: list[int] = []
    chosen = [0] * len(stretches)
    for index in sorted(range(len(stretches)), key=lambda index: stretches[index].start):
        each = stretches[index]
        lane = next((lane for lane, end in enumerate(free_from) if end <= each.start), len(free_from))
        free_from[lane : lane + 1] = [each.end]
        chosen[index] = lane
    return chosen
