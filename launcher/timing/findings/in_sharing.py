"""Findings about work that more workers do not make faster."""

import re
from collections.abc import Iterator, Sequence

from launcher.records.events import Repeated, Sharing
from launcher.text import duration, listing, shorten, size
from launcher.timing.gain import Gain
from launcher.timing.loop import CALLS_FOR_A_FINDING, Account
from launcher.timing.model import Finding
from launcher.timing.steps import StepBook

_MOST_SHARED = 0.9
_MINOR_SHARE = 0.1  # of the time of the longest step
_MOST_STEPS = 2
_LEAST_GAIN = 1.15  # The estimate is good to about this much.
_CURES = {
    r"PyFunc": "Python runs only on the lead. Use TensorFlow's ops, or move it to the input pipeline.",
    r"String|Table|Regex|Ragged|Unicode|Decode|Parse": "Prepare text and ragged data in the input pipeline, "
    "with `dataset.map`, so that the step gets dense numbers.",
    r"(?i)^(placeholder|_?arg(ument)?)$": "Give every input of the step the batch as its first axis.",
}
_CURE = "Use ops that treat each row by itself, or move this one to the input pipeline or the step's end."


def not_shared(steps: Sequence[tuple[Sharing, int]], book: StepBook) -> Iterator[Finding]:
    """Finds steps with much unshared work. `steps` come with their microseconds, the longest first."""
    major = [each for each, us in steps if us >= _MINOR_SHARE * steps[0][1]]
    for sharing in [each for each in major if each.shared_share <= _MOST_SHARED][:_MOST_STEPS]:
        tally = book.by_name().get(sharing.step)
        yield _finding(sharing, tally.source or None if tally else None)


def does_not_pay(sharing: Sharing, gain: Gain, account: Account, has_slow_input: bool) -> Iterator[Finding]:
    tally, workers, parts = account.steps[sharing.step], sharing.workers, gain.parts
    if workers < 2 or tally.lead_time.calls < CALLS_FOR_A_FINDING:
        return
    if gain.speedup < _LEAST_GAIN:
        text = (
            f"One process would be {'faster than' if gain.speedup * _LEAST_GAIN < 1 else 'about as fast as'}"
        )
        text += f" these {workers} workers"
    elif gain.with_all_cores >= gain.speedup * _LEAST_GAIN:
        text = f"One process with the cores of {gain.neighbours} workers may be as fast as these {workers}"
    else:
        return
    link = "" if gain.neighbours == workers else ", or a faster link between the hosts"
    costs = [
        (parts.sums, f"summing {size(sharing.bytes_per_step)}", f"Use a larger batch{link}."),
        (
            parts.waiting,
            "waiting for the slowest worker",
            "Use a larger batch, and cores that nothing else uses.",
        ),
        (parts.plumbing, "handing out the step", "Use a larger batch."),
        (parts.repeated, "work that is not split, such as the optimiser's", "Use a larger batch."),
        (gain.outside_us, "the lead's Python and input", "Use a larger batch, or do less between steps."),
    ]
    costs.sort(reverse=True)
    if has_slow_input and costs[0][0] == gain.outside_us:  # The finding about input has the cure.
        return
    largest = [f"{duration(us / 1000)} on {what}" for us, what, _ in costs[:3] if us > costs[0][0] / 10]
    fewer = "fewer workers, or plain `python`" if workers > 2 else "one worker, or plain `python`"
    yield Finding(
        "sharing_does_not_pay",
        text,
        f"They are about {gain.speedup:.2g} times as fast as one. Of each {shorten(sharing.step)} of "
        f"{sharing.rows:,} rows, a worker spends {duration(parts.split / workers / 1000)} on its own rows, "
        f"and {listing(largest)}.",
        f"{costs[0][2]} Otherwise use {fewer}.",
        tally.source or None,
    )


def _finding(sharing: Sharing, call_site: str | None) -> Finding:
    step, workers, share = shorten(sharing.step), sharing.workers, sharing.shared_share
    if sharing.reason:
        return Finding(
            "not_shared",
            f"{step} is not shared: {sharing.reason.rstrip('.')}",
            f"The lead does all of it, so {workers} workers are no faster than one. The result is the same.",
            "Remove that cause, or run on one worker.",
            call_site,
        )
    text = f"{1 - share:.0%} of the work of {step} is not shared"
    cost = f"So {workers} workers can make it at most {1 / (1 - share + share / workers):.2g} times as fast."
    if not sharing.repeated:
        evidence = f"Every worker does that part for the whole batch. {cost}"
        return Finding(
            "not_shared", text, evidence, "Give each worker at least one row of a batch.", call_site
        )
    first, *others = sharing.repeated
    rest = listing([f"{each.share:.0%} to {_described(each)}" for each in others if each.share >= 0.01], 3)
    return Finding(
        "not_shared",
        f"{text}, because of {first.type}",
        f"That part is done for the whole batch, with the same result. {first.share:.0%} is due to "
        f"{_described(first)}{f'; {rest}' if rest else ''}. {cost}",
        next((cure for kinds, cure in _CURES.items() if re.search(kinds, first.type)), _CURE),
        first.source or call_site,
    )


def _described(op: Repeated) -> str:
    return f"{shorten(op.op)} ({op.type}{f', {op.source}' if op.source else ''})"
