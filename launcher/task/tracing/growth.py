"""How much memory a profiler window has taken. Reading it out takes several times as much."""

import resource
import sys

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_ENOUGH, _TOO_MUCH = 15_000_000, 50_000_000
_FOR_WARMING_UP = 100_000_000


class Growth:
    """Of the peak, which a step's own tensors have already reached in its earlier calls."""

    def __init__(self) -> None:
        self._before = _peak()

    def expect_warm_up(self) -> None:
        self._before = _peak() + _FOR_WARMING_UP

    def is_enough(self) -> bool:
        return _peak() - self._before > _ENOUGH

    def is_too_much(self) -> bool:
        return _peak() - self._before > _TOO_MUCH


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
