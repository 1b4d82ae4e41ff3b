"""Findings about time that the loop loses between its steps, or in a few of their calls."""

from collections import Counter
from collections.abc import Iterator

from launcher.text import duration, plural, shorten
from launcher.timing.loop import CALLS_FOR_A_FINDING, Account
from launcher.timing.model import Finding
from launcher.timing.series import Histogram
from launcher.timing.tally import STALL_US

_LEAST_SHARE = 0.3
_LEAST_GAP_US, _LONG_GAP_US = 3000, 100_000
_LONG_GAP_IN_FIT_US = 500_000  # Keras itself takes up to a few tenths of a second between epochs.
_KERAS_STEPS = ("train", "validate", "predict")
_IN_FIT = "That is Keras's callbacks, and its work for each epoch. Save less often, or use longer epochs."


def between_steps(account: Account) -> Iterator[Finding]:
    share, gaps = account.share("between"), Histogram()
    if account.calls < CALLS_FOR_A_FINDING or share < _LEAST_SHARE:
        return
    lines: Counter[str] = Counter()
    for tally in account.steps.values():
        gaps |= tally.python_gaps
        lines += tally.gap_lines
    line, count = max(lines.items(), key=lambda item: item[1], default=("", 0))
    is_clear = line and count >= max(2, lines.total() / 3)
    name = max(account.steps, key=lambda name: account.steps[name].gaps.total)
    is_in_fit = name.partition(" #")[0] in _KERAS_STEPS and line in ("", account.steps[name].source)
    slow, slow_us = gaps.at_least(_LEAST_GAP_US)
    long, long_us = gaps.at_least(_LONG_GAP_IN_FIT_US if is_in_fit else _LONG_GAP_US)
    half_us = account.micros["between"] / 2
    stalls, stalls_us = gaps.at_least(STALL_US)
    is_habit = (slow > account.calls / 4 and slow_us >= half_us) or (long >= 3 and long_us >= half_us)
    if stalls_us >= half_us and stalls < 3:
        evidence = f"{plural(stalls, 'pause')} took {duration(stalls_us / 1000)}, after {shorten(name)}."
        advice = "See what the script waits for there, and do it before the loop or in a thread."
    elif is_habit:
        evidence = (
            f"That is {duration(account.per_call_ms('between'))} a step, most of it after {shorten(name)}."
        )
        advice = "Log and save less often, prepare batches in tf.data, and move arithmetic into the step."
    else:
        return
    yield Finding(
        "between_steps",
        f"{account.shown('between')} of the loop passes in Python between steps",
        evidence
        + (f" The script was at {line} in {count:,} of {lines.total():,} looks." if is_clear else ""),
        _IN_FIT if is_in_fit else advice,
        line if is_clear else account.steps[name].source or None,
    )


def stalled_calls(account: Account) -> Iterator[Finding]:
    for name, tally in account.steps.items():
        (count, micros), usual_ms = tally.stalls, tally.usual.percentile_ms(0.5) or 0
        share = micros / (sum(account.micros.values()) or 1)
        if share >= _LEAST_SHARE:
            yield Finding(
                "stalled_calls",
                f"{share:.0%} of the loop is lost in {plural(count, 'call')} of {shorten(name)}",
                f"A usual call takes {duration(usual_ms)}, and {duration(micros / 1000)} "
                "more passed in calls that were not traced. The chart of step times shows which.",
                "The input may have stalled, as when a shuffle buffer fills. `--trace all` shows the cause.",
                tally.source or None,
            )
