"""Telling how the transfers in one direction are doing."""

import time
from collections.abc import Callable, Collection, Mapping

from launcher.staging.transfer import PIECE_BYTES, Progress
from launcher.text import duration, listing, plural, size

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2, 30
_WORTH_A_LINE = 10_000_000


class Meter:
    """Shows progress: as a live line on a terminal, and elsewhere as lines at growing intervals."""

    def __init__(self, verb: str, say: Callable[[str], None]) -> None:
        self._verb, self._say = verb, say
        self._began: float | None = None
        self._pause_s = self._due = 0.0

    def line(self, under_way: Mapping[str, Progress], is_live: bool) -> str:
        """The line for the transfers that are under way, or nothing if there are none."""
        now = time.monotonic()
        if not under_way:
            self._began = None
            return ""
        if self._began is None:
            self._began, self._pause_s, self._due = now, _FIRST_PAUSE_S, now + _FIRST_PAUSE_S
        text = f"{self._verb} {listing(list(under_way), 3)}: {_state(under_way.values(), now - self._began)}"
        if now >= self._due and not is_live:
            self._pause_s = min(_LONGEST_PAUSE_S, 1.5 * self._pause_s)
            self._due = now + self._pause_s
            self._say(text)
        return text


def _state(every: Collection[Progress], seconds: float) -> str:
    files, files_done = sum(each.files for each in every), sum(each.files_done for each in every)
    if not any(each.is_counted for each in every):
        return f"counting files, {files:,} so far"
    if files_done == files:
        return f"putting {plural(files, 'file')} in place" if files else "tidying up"
    moved, total = sum(each.moved for each in every), sum(each.size for each in every)
    done = moved + sum(each.spared for each in every)
    rate = f", {size(moved / seconds)}/s" if seconds >= 1 and moved >= PIECE_BYTES else ""
    return f"{done / max(1, total):.0%} of {size(total)}, {files_done:,} of {plural(files, 'file')}{rate}"


def summary(progress: Progress, seconds: float) -> str:
    """A finished transfer's size and time, or nothing if it was small and quick."""
    if progress.size < _WORTH_A_LINE and seconds < _FIRST_PAUSE_S:
        return ""
    spared = f"; {size(progress.spared)} had been sent before" if progress.spared else ""
    return f"{size(progress.moved)} in {duration(1000 * seconds)}{spared}"
