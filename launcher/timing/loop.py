"""Where the time of a job's loop went: its repeated steps, and the gaps between them."""

from collections import defaultdict
from collections.abc import Mapping

from launcher.records.events import CallState
from launcher.timing.breakdown import Breakdown
from launcher.timing.model import Loop
from launcher.timing.split import Split
from launcher.timing.steps import StepBook
from launcher.timing.tally import STALL_FACTOR, Tally

_LEAST_REPEATS = 2
_PAUSE_US = 100_000
CALLS_FOR_A_FINDING = 5


class Account:
    def __init__(self, book: StepBook, traced: Mapping[str, Breakdown]) -> None:
        self.task, self.book = book.lead, book
        self.steps = _loop_steps(book)
        self.micros: dict[str, float] = defaultdict(float)
        self._tracing_us: float = book.tracing_us
        self.input_us: dict[str, float] = {}  # by step
        self.calls = sum(tally.in_loop.count for tally in self.steps.values())
        for name, tally in self.steps.items():
            before = self.micros["input"]
            step = traced.get(name)
            step = step if step and step.is_whole else None
            self._add_calls(tally, step)
            self._add_gaps(tally, step)
            self.input_us[name] = self.micros["input"] - before

    def share(self, *parts: str) -> float:
        return sum(self.micros[part] for part in parts) / (sum(self.micros.values()) or 1)

    def shown(self, part: str) -> str:
        """A part's share as a percentage, rounded as in the report's first line."""
        return f"{round(self.share(part), 4):.0%}"

    def per_call_ms(self, part: str) -> float:
        return self.micros[part] / max(1, self.calls) / 1000

    def row(self, job_s: float) -> Loop | None:
        if not self.steps or not (total_us := sum(self.micros.values())):
            return None
        parts = sorted(self.micros.items(), key=lambda part: -part[1])
        shares = {part: share for part, us in parts if (share := round(us / total_us, 4))}
        seconds, tallies = min(job_s, total_us / 1e6), self.steps.values()
        if any(tally.thread != "main" for tally in tallies):  # Threads overlap.
            heard_s = max(each.recent[-1][0] for each in tallies) - min(each.first_heard for each in tallies)
            seconds = min(seconds, heard_s or seconds)
        tracing_s = min(job_s - seconds, self._tracing_us / 1e6)
        return Loop(self.task, round(seconds, 3), round(job_s - seconds, 3), shares, round(tracing_s, 3))

    def _add_calls(self, tally: Tally, step: Breakdown | None) -> None:
        plain, traced = tally.repeats[CallState.PLAIN], tally.repeats[CallState.TRACED]
        slowed_us = max(0, traced.total - traced.count * plain.mean_ms * 1000) if tally.untraced else 0
        self._tracing_us += slowed_us
        own_us = plain.total + traced.total - slowed_us
        if step:
            # A trace of usual calls says nothing of a stall.
            stalled_us, split = tally.stalls[1], step.split.times(own_us / sum(step.split))
            waited_us = min(split.input, plain.input + traced.input) if stalled_us else 0
            rest = split._replace(input=split.input - waited_us)
            parts = rest.times(max(0, 1 - stalled_us / (sum(rest) or 1)))._asdict()
            parts |= {"input": parts["input"] + waited_us, "unsplit": min(stalled_us, sum(rest))}
        else:
            waited_us = min(own_us, plain.input + traced.input)
            parts = {"input": waited_us, "unsplit": own_us - waited_us}
        for part, micros in (*parts.items(), ("overhead", tally.rebuilds.total)):
            self.micros[part] += micros

    def _add_gaps(self, tally: Tally, step: Breakdown | None) -> None:
        rest_us = tally.gaps.total - tally.gaps.input
        self.micros["input"] += tally.gaps.input
        parts = split_of_gaps(tally, step)._asdict()
        parts["between"] = parts.pop("overhead")
        if tally.kind == "span":  # What the other spans took is no gap.
            others_us = sum(each.in_loop.total for each in _own(self.book).values() if each is not tally)
            parts["unsplit"] = max(0, min(rest_us, others_us) - (rest_us - parts["between"]))
            parts["between"] -= parts["unsplit"]
        for part, micros in parts.items():
            self.micros[part] += micros


def split_of_gaps(tally: Tally, step: Breakdown | None) -> Split:
    """The gaps' split in microseconds, without input. Overhead is Python, and so is any long pause."""
    rest_us = tally.gaps.total - tally.gaps.input
    if not (step and step.gap_split and sum(traced := step.gap_split._replace(input=0))):
        return Split(0, 0, 0, 0, rest_us)
    _, pauses_us = tally.python_gaps.at_least(max(_PAUSE_US, round(STALL_FACTOR * sum(traced) * 1000)))
    usual = traced.times(max(0, rest_us - pauses_us - tally.building_us) / sum(traced))
    return usual._replace(overhead=usual.overhead + rest_us - sum(usual))


def _own(book: StepBook) -> dict[str, Tally]:
    return {
        name: tally
        for name, by_task in book.tallies.items()
        if (tally := by_task.get(book.lead)) and tally.thread != "helper" and tally.knows_states
    }


def _loop_steps(book: StepBook) -> dict[str, Tally]:
    """The loop's steps: the lead's calls on its busiest kind of thread, or else its longest span."""
    repeated = {name: tally for name, tally in _own(book).items() if tally.in_loop.count or tally.gaps.count}
    calls = {name: tally for name, tally in repeated.items() if tally.kind != "span"}
    by_thread = [
        {name: each for name, each in calls.items() if each.thread == kind} for kind in ("main", "other")
    ]
    chosen = max(
        by_thread, key=lambda steps: sum(each.in_loop.total + each.gaps.input for each in steps.values())
    )
    if sum(tally.in_loop.count for tally in chosen.values()) >= _LEAST_REPEATS:
        return chosen
    spans = [item for item in repeated.items() if item[1].in_loop.count >= _LEAST_REPEATS]
    return dict([max(spans, key=lambda item: item[1].in_loop.total)] if spans else [])
