"""How far the lead's script got in each of its incarnations, and so what faults cost."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.records.events import Fitting, Resumed, Steps
from launcher.timing.tally import Tally

_NOT_TRAINING = ("validate", "predict")


@dataclass
class StepTotals:
    """One step's calls in one incarnation. Times are seconds since the run began."""

    first_s: float  # when its first call ended
    last_s: float = 0
    calls: int = 0
    micros: int = 0

    @property
    def period_s(self) -> float:
        """The mean time from call to call, with all that comes between them, such as validation."""
        return (self.last_s - self.first_s) / max(1, self.calls - 1)


@dataclass
class Incarnation:
    attempt: int
    began_s: float
    totals: dict[str, StepTotals] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)  # calls that a snapshot stood in for
    fits: dict[str, list[Fitting]] = field(default_factory=dict)  # the first, and one with another `_drift`
    fit_count: int = 0
    is_cut_off: bool = False  # Its last batch of steps has not come.

    @property
    def trained(self) -> set[str]:
        return {*self.fits, *self.skipped}

    @property
    def first_s(self) -> float:
        """When its steps would have begun, had its first call taken no longer than the others."""
        first = min(self.totals.values(), key=lambda each: each.first_s)
        return max(self.began_s, first.first_s - first.period_s)

    @property
    def last_s(self) -> float:
        return max(each.last_s for each in self.totals.values())


class Redone(NamedTuple):
    steps: int = 0
    seconds: float = 0
    is_lower_bound: bool = False  # More steps may have run than were reported.


class ProgressBook:
    def __init__(self) -> None:
        self.incarnations: list[Incarnation] = []
        self.regrouping = Redone()

    def begin_incarnation(self, attempt: int, elapsed_s: float) -> None:
        self.incarnations.append(Incarnation(attempt, elapsed_s))

    def add(self, event: Steps | Resumed | Fitting, elapsed_s: float) -> None:
        incarnation = self.incarnations[-1]
        if isinstance(event, Resumed):
            incarnation.skipped[event.step] += event.calls
            return
        if isinstance(event, Fitting):
            incarnation.fit_count += 1
            fits = incarnation.fits.setdefault(event.step, [])
            if not fits or (len(fits) == 1 and _drift(event) != _drift(fits[0])):
                fits.append(event)
            return
        incarnation.is_cut_off = event.has_more
        for calls in event.calls:
            if calls.micros and calls.thread != "helper":
                since_us = sum(calls.micros[1:]) + sum(gap.python + gap.input for gap in calls.gaps)
                total = incarnation.totals.setdefault(calls.name, StepTotals(elapsed_s - since_us / 1e6))
                total.last_s = elapsed_s
                total.calls += len(calls.micros)
                total.micros += sum(calls.micros)

    def redone(self, tallies: Mapping[str, Tally]) -> list[Redone | None]:
        """For each incarnation, the training steps that an earlier one had made. None if nothing tells."""
        found: list[Redone | None] = [Redone()] if self.incarnations else []
        reached: dict[str, int | None] = {}
        is_known = any(incarnation.totals for incarnation in self.incarnations)
        for at, before in enumerate(self.incarnations[:-1], 1):
            for name in before.trained:
                start, most = self._start(at - 1, name), reached.get(name, 0)
                made = before.totals[name].calls if name in before.totals else 0
                reached[name] = None if start is None or most is None else max(most, start + made)
            is_known &= not _has_own_loop(before, tallies)
            found.append(self._redone(at, reached) if is_known else None)
        return found

    def idle_s(self, now_s: float) -> float:
        """The time from each incarnation's last step to the next one's first."""
        if not (stepped := [incarnation for incarnation in self.incarnations if incarnation.totals]):
            return self.incarnations[-1].began_s - self.incarnations[0].began_s if self.incarnations else 0
        first, last, latest = stepped[0], stepped[-1], self.incarnations[-1]
        idle_s = first.began_s - self.incarnations[0].began_s
        idle_s += sum(
            max(0, incarnation.first_s - before.last_s) for before, incarnation in itertools.pairwise(stepped)
        )
        if latest is not last:  # No step marks the end of its set-up, so that is taken to be as the first's.
            idle_s += min(now_s, latest.began_s + first.first_s - first.began_s) - last.last_s
        return idle_s

    def _redone(self, at: int, reached: Mapping[str, int | None]) -> Redone | None:
        incarnation, steps, seconds = self.incarnations[at], 0, 0.0
        for name in incarnation.trained & incarnation.totals.keys():
            if (start := self._start(at, name)) is None or (most := reached.get(name, 0)) is None:
                return None
            again = min(incarnation.totals[name].calls, max(0, most - start))
            # A snapshot may hold steps that were never reported. Their time would pass for idle.
            unreported = max(0, start - most)
            totals = (each.totals[name] for each in self.incarnations if name in each.totals)
            longest = max(totals, key=lambda total: total.calls)
            steps, seconds = steps + again, seconds + (again - unreported) * longest.period_s
        is_lower_bound = bool(incarnation.totals) and any(each.is_cut_off for each in self.incarnations[:at])
        return Redone(steps, seconds, is_lower_bound)

    def _start(self, at: int, name: str) -> int | None:
        """How many calls of this step an incarnation's restored state already held. None if unknown."""
        incarnation = self.incarnations[at]
        if incarnation.skipped:  # Then the script goes through all of its fits.
            return incarnation.skipped[name]
        earlier = [each for each in self.incarnations[:at] if each.trained]
        if not any(name in each.trained for each in earlier):
            return 0
        # A script that keeps its own place may leave out whole fits, and then names go to other models.
        origin = earlier[0]
        if any(each.trained != {name} for each in earlier) or name not in origin.fits:
            return None
        first, own, base = origin.fits[name][0], incarnation.fits[name][0], origin.skipped[name]
        if first.iterations is not None and own.iterations is not None and own.iterations > first.iterations:
            is_steady = all(len(each.fits.get(name, ())) < 2 for each in earlier)
            return base + own.iterations - first.iterations if is_steady else None
        is_same = (own.epoch, own.epochs, own.iterations) == (first.epoch, first.epochs, first.iterations)
        return base if is_same and all(each.fit_count < 2 for each in earlier) else None


def _drift(fit: Fitting) -> int | None:
    """The optimiser's count less the step's. It is constant while the optimiser counts every step."""
    return None if fit.iterations is None else fit.iterations - fit.calls


def _has_own_loop(incarnation: Incarnation, tallies: Mapping[str, Tally]) -> bool:
    """Whether most of its steps were no part of a `fit`. Only the script knows its place in those."""
    own_us = fit_us = 0
    for name, total in incarnation.totals.items():
        if name in incarnation.trained or name.startswith(_NOT_TRAINING):
            fit_us += total.micros
        elif not (incarnation.trained and name in tallies and tallies[name].kind == "span"):
            own_us += total.micros
    return own_us > fit_us
