"""The times of every call of every step."""

from collections import Counter

from launcher.records.events import Steps
from launcher.timing.model import StepRow
from launcher.timing.tally import Tally


class StepBook:
    def __init__(self) -> None:
        self.tallies: dict[str, dict[str, Tally]] = {}
        self.lead = ""
        self.workers: set[str] = set()  # that run no script, and compute their rows of the lead's steps
        self._growths: Counter[str] = Counter()
        self.tracing_us = 0  # in the lead
        self.unfinished: set[str] = set()  # tasks whose last batch has not come

    def add(self, steps: Steps) -> None:
        self.tracing_us += steps.tracing_us * (steps.task == self.lead)
        (self.unfinished.add if steps.has_more else self.unfinished.discard)(steps.task)
        for calls in steps.calls:
            by_task = self.tallies.setdefault(calls.name, {})
            if steps.task not in by_task:
                by_task[steps.task] = Tally(calls, self._growths[steps.task])
            by_task[steps.task].add(calls, steps.time)
            self._growths[steps.task] += calls.grew

    def restart(self, task: str) -> None:
        """Notes a task's restart. Its new process warms up again, so its first calls are left out too."""
        for by_task in self.tallies.values():
            if task in by_task:
                by_task[task].is_warm = False

    def leading(self, name: str) -> tuple[str, Tally]:
        """The lead's calls, or else those of the first task by name."""
        task = self.lead if self.lead in self.tallies[name] else min(self.tallies[name])
        return task, self.tallies[name][task]

    def by_name(self) -> dict[str, Tally]:
        return {name: tally for name in self.tallies if (tally := self.leading(name)[1]).count}

    @property
    def peers(self) -> set[str]:
        """The tasks beside the lead that have steps of their own, or their share of the lead's."""
        return self.workers.union(*self.tallies.values()) - {self.lead}

    def pace(self) -> str | None:
        """The count and the rate of the step that has taken the most time, for the live line."""
        tallies = self.by_name()
        if not tallies:
            return None
        name = max(tallies, key=lambda name: (tallies[name].thread != "helper", tallies[name].in_loop.total))
        (then, before), (now, count) = tallies[name].recent[0], tallies[name].recent[-1]
        rate = f", {(count - before) / (now - then):,.1f}/s" if now > then else ""
        return f"{name}: {count:,} done{rate}"

    def rows(self) -> list[StepRow]:
        """The report's rows, the longest step first. A queue runner's mostly wait, so they come last."""
        tallies = self.by_name()
        order = sorted(tallies, key=lambda name: (tallies[name].thread == "helper", -tallies[name].total_us))
        return list(map(self._row, order))

    def _row(self, name: str) -> StepRow:
        task, tally = self.leading(name)
        usual, gaps = tally.usual, tally.gaps
        mean_ms = usual.mean_ms or tally.total_us / tally.count / 1000
        row = StepRow(
            name=name,
            kind=tally.kind,
            task=task,
            count=tally.count,
            first_ms=tally.first_us / 1000,
            p25_ms=usual.percentile_ms(0.25),
            p50_ms=usual.percentile_ms(0.5),
            p75_ms=usual.percentile_ms(0.75),
            p95_ms=usual.percentile_ms(0.95),
            total_ms=tally.total_us / 1000,
            items_per_s=round(tally.items / tally.count / mean_ms * 1000, 3)
            if tally.items and mean_ms
            else None,
            graph_grew=tally.grew,
            p50_ms_by_task={
                task: each.usual.percentile_ms(0.5) for task, each in sorted(self.tallies[name].items())
            },
            source=tally.source or None,
        )
        if gaps.count and usual.count:
            waited_ms = gaps.input / gaps.count / 1000
            row.between_ms = round(gaps.mean_ms - waited_ms, 4)
            row.input_ms = round(waited_ms + usual.input / usual.count / 1000, 4)
            row.period_ms = round(mean_ms + gaps.mean_ms, 4)
        return row
