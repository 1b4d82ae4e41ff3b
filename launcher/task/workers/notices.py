"""What a script tells the launcher of how its training is shared."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from launcher.records.events import (
    LeadTime,
    Message,
    Notice,
    Regrouped,
    Repeated,
    Resumed,
    Sharing,
    Training,
    TrainingWay,
)
from launcher.task.tracing import graphs
from launcher.task.tracing.pace import local
from launcher.text import encodable

if TYPE_CHECKING:
    from launcher.partition.work import Work

_MOST_CULPRITS = 5
_MOST_EVENTS = 500


class Notices:
    def __init__(self, send: Callable[[Message], None], workers: int) -> None:
        self.ways: set[TrainingWay] = set()
        self._send, self._workers = send, workers
        self._warned: set[str] = set()
        self._events = 0

    def training(self, way: TrainingWay) -> None:
        if way not in self.ways:
            self.ways.add(way)
            self._send(Training(way))

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._send(Notice(encodable(f"{text}.")))

    def shared(self, work: "Work", workers: int, rows: int, bytes_summed: int) -> None:
        self._events += 1
        if self._events > _MOST_EVENTS:
            return
        name, call_site = _step_under_way()
        total = work.shared + sum(work.repeated.values())
        largest = sorted(work.repeated.items(), key=lambda item: -item[1])[:_MOST_CULPRITS]
        repeated = [
            Repeated(
                node.name,
                node.kind,
                graphs.line_of(node.origin, call_site) if node.origin else "",
                own / total,
            )
            for node, own in largest
        ]
        self._send(Sharing(name, workers, rows, work.shared / total if total else 1, bytes_summed, repeated))

    def spent(self, graph_s: float, sums_s: float, plumbing_s: float) -> None:
        if timed := local.pace.call:  # One call may run several steps.
            micros = (round(seconds * 1e6) for seconds in (graph_s, sums_s, plumbing_s))
            timed.lead_time = (timed.lead_time or LeadTime(calls=1)) + LeadTime(0, *micros)

    def regrouped(self, lost_s: float, steps_redone: int) -> None:
        timed = local.pace.call
        usual_s = timed.step.last_ns / 1e9 if timed else 0
        self._send(Regrouped(max(0, lost_s - usual_s), steps_redone))
        if timed:
            timed.is_warming = True  # Or the report would take it for a slow step.

    def resumed(self, text: str, step: str, calls: int) -> None:
        self.training("shared")
        self.warn(text)
        self._send(Resumed(step, calls))

    def not_shared(self, reason: str) -> None:
        name, _ = _step_under_way()
        if (text := f"the step {name} is not shared: {reason}") not in self._warned:
            self.warn(text)
            self._send(Sharing(name, self._workers, 0, 0, 0, reason=encodable(reason)))


def _step_under_way() -> tuple[str, str]:
    """The name of the step that this thread is in, and the user's line that calls it."""
    timed = local.pace.call
    return (timed.step.name, timed.step.source) if timed else ("of this call", "")
