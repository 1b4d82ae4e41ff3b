"""When to trace."""

import time

from launcher.events import TraceMode

MAX_OPS = 50_000  # in one trace
# For one process and one attempt. An op takes about 100 bytes in the event log.
OP_BUDGET = {"off": 0, "sample": 200_000, "all": 2_000_000}
_COST_SHARE = 0.005


class Schedule:
    """Ever longer pauses, each long enough that tracing takes half a percent of the time."""

    def __init__(self, mode: TraceMode) -> None:
        self._always = mode == "all"
        self._pause_s = 1.0
        self._next = 0.0

    def is_due(self) -> bool:
        return self._always or time.monotonic() >= self._next

    def traced(self, cost_s: float) -> None:
        if self.is_due():
            self._pause_s *= 1.5
        self._next = time.monotonic() + max(self._pause_s, cost_s / _COST_SHARE)
