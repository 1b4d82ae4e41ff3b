"""The times of every call of every step."""

from collections import deque

from launcher.events import Calls, StepKind, Steps
from launcher.timing.model import StepRow
from launcher.timing.series import Histogram, Means

_PACE_OVER_BATCHES = 10


class Tally:
    """One step in one task."""

    def __init__(self, kind: StepKind) -> None:
        self.kind = kind
        self.count = self.first_us = self.total_us = self.grew = 0
        self.repeats = self.repeats_us = 0
        self.items = 0.0
        self.is_warm = False
        self.histogram, self.means = Histogram(), Means()
        self.recent: deque[tuple[float, int]] = deque(maxlen=_PACE_OVER_BATCHES)

    def add(self, calls: Calls, when: float) -> None:
        self.items += calls.items
        if not calls.micros:
            return
        repeats = calls.micros if self.is_warm else calls.micros[1:]
        if not self.count:
            self.first_us = calls.micros[0]
        self.is_warm = True
        self.count += len(calls.micros)
        self.total_us += sum(calls.micros)
        self.repeats += len(repeats)
        self.repeats_us += sum(repeats)
        self.grew += calls.grew
        self.histogram.add(repeats)
        self.means.add(repeats)
        self.recent.append((when, self.count))

    def percentile_ms(self, share: float) -> float | None:
        micros = self.histogram.percentile(share)
        return None if micros is None else round(micros / 1000, 4)


class StepBook:
    def __init__(self) -> None:
        self.tallies: dict[str, dict[str, Tally]] = {}
        self.lead = ""

    def add(self, steps: Steps) -> None:
        for calls in steps.calls:
            by_task = self.tallies.setdefault(calls.name, {})
            if steps.task not in by_task:
                by_task[steps.task] = Tally(calls.kind)
            by_task[steps.task].add(calls, steps.time)

    def restart(self) -> None:
        """Each attempt warms up anew, so each has a first call to leave out."""
        for by_task in self.tallies.values():
            for tally in by_task.values():
                tally.is_warm = False

    def foremost(self, name: str) -> tuple[str, Tally]:
        """The lead's calls, or else those of the first task by name."""
        task = self.lead if self.lead in self.tallies[name] else min(self.tallies[name])
        return task, self.tallies[name][task]

    def pace(self) -> str | None:
        """How the step that has taken the most time is coming on."""
        tallies = {name: self.foremost(name)[1] for name in self.tallies}
        if not tallies:
            return None
        name = max(tallies, key=lambda name: tallies[name].repeats_us)
        (then, before), (now, count) = tallies[name].recent[0], tallies[name].recent[-1]
        rate = f", {(count - before) / (now - then):,.1f}/s" if now > then else ""
        return f"{name}: {count:,} done{rate}"

    def rows(self) -> list[StepRow]:
        return sorted(map(self._row, self.tallies), key=lambda row: -row.total_ms)

    def _row(self, name: str) -> StepRow:
        task, tally = self.foremost(name)
        per_second = None
        if tally.items and tally.total_us:
            mean_us = tally.repeats_us / tally.repeats if tally.repeats_us else tally.total_us / tally.count
            per_second = round(tally.items / tally.count / mean_us * 1e6, 3)
        return StepRow(
            name=name,
            kind=tally.kind,
            task=task,
            count=tally.count,
            first_ms=tally.first_us / 1000,
            p25_ms=tally.percentile_ms(0.25),
            p50_ms=tally.percentile_ms(0.5),
            p75_ms=tally.percentile_ms(0.75),
            p95_ms=tally.percentile_ms(0.95),
            total_ms=tally.total_us / 1000,
            items_per_s=per_second,
            graph_grew=tally.grew,
            p50_ms_by_task={
                task: each.percentile_ms(0.5) for task, each in sorted(self.tallies[name].items())
            },
        )
