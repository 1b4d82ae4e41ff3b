"""The finding about slow input, with advice that fits the pipeline as the profiler saw it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from launcher.text import duration, shorten
from launcher.timing.breakdown import Breakdown
from launcher.timing.loop import CALLS_FOR_A_FINDING, Account
from launcher.timing.model import Finding

_LEAST_SHARE, _LEAST_MS = 0.3, 2
_CHEAPER = "Make the mapped function cheaper, or give the job more cores."
_CURES = {  # by the slow stage
    r"Map": "Give `map` a `num_parallel_calls`. Python in it still runs one call at a time.",
    r"ParallelMap|MapAndBatch": f"The map is parallel already, but for any Python in it. {_CHEAPER}",
    r"Generator": "Make the Python that yields the batches faster. A PyDataset can have more `workers`.",
    r"Interleave|FlatMap": "Read several sources at once, with `interleave` and its `num_parallel_calls`.",
    r"Filter": "Filter the data once, before the job, or before the costly stages.",
    r"Shuffle|ShuffleAndRepeat": "Use a smaller shuffle buffer, or shuffle the names of the files.",
    r"(Padded)?Batch": "Give `batch` a `num_parallel_calls`, or make the rows smaller.",
}
_READERS = r"TFRecord|TextLine|FixedLengthRecord|CSV|Csv"
_STAGE_BY_STAGE = "Time the pipeline by itself, adding one stage at a time, to find the slow one."


def input_bound(account: Account, traced: Mapping[str, Breakdown]) -> Iterator[Finding]:
    if account.calls < CALLS_FOR_A_FINDING or account.share("input") < _LEAST_SHARE:
        return
    name = max(account.input_us, key=account.input_us.__getitem__)
    tally = account.steps[name]
    waited_ms = account.input_us[name] / max(1, tally.in_loop.count) / 1000
    if waited_ms >= _LEAST_MS:
        stage, advice = _diagnosis(traced.get(name), waited_ms)
        yield Finding(
            "input_bound",
            f"{account.shown('input')} of the loop is spent waiting for input",
            f"{shorten(name)} waits {duration(waited_ms)} a step for its next batch.{stage}",
            advice,
            tally.source or None,
        )


def late_for_input(main: Breakdown) -> Iterator[Finding]:
    """Finds slow input on another task, which the lead's loop shows only as waiting for peers."""
    for task, lateness in main.lateness.items():
        waited_ms = lateness.for_input * main.cycle_ms
        if main.is_warm and lateness.for_input >= _LEAST_SHARE and waited_ms >= _LEAST_MS:
            stage, advice = _diagnosis(main, waited_ms)
            yield Finding(
                "input_bound",
                f"The others wait for the input of {task} for {lateness.for_input:.0%} of the step",
                f"It waits {duration(waited_ms)} longer for each batch than they do.{stage}",
                f"See how its data and its disk differ from theirs. {advice}",
                main.call_site,
            )


def _diagnosis(step: Breakdown | None, waited_ms: float) -> tuple[str, str]:
    """A sentence about the slow stage, if it is known, and the advice."""
    if not step:
        return "", f"The step was not traced, so its pipeline is unknown. {_STAGE_BY_STAGE}"
    stages: Counter[str] = Counter()
    for window in {id(sample.stages): sample.stages for sample in step.samples}.values():
        stages.update(window or {})
    kinds = {kind for path in stages for kind in _kinds(path)}
    if not (path := _slow_stage(stages, waited_ms * step.calls * 1000)):
        if any(sample.moved_maps for sample in step.samples):
            return (
                " The workers already share the pipeline's maps, each for its own rows.",
                _CHEAPER + _caching(kinds),
            )
        return "", _STAGE_BY_STAGE + _prefetching(kinds)
    *later, kind = _kinds(path)
    if re.fullmatch(_READERS, kind) or kind == "ParallelInterleave":
        is_parallel = "ParallelInterleave" in (*later, kind)
        advice = "The files are read in parallel already." if is_parallel else _CURES["Interleave|FlatMap"]
        advice += " Put the data on a faster disk."
    else:
        advice = next((cure for each, cure in _CURES.items() if re.fullmatch(each, kind)), "Make it cheaper.")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", kind).lower()
    stage = f" The slow tf.data stage is {words} ({' > '.join(reversed(path.split('::')))})."
    return stage, advice + ("" if kind == "Generator" else _caching(kinds) + _prefetching(kinds))


def _caching(kinds: set[str]) -> str:
    is_lacking = not any("Cache" in each for each in kinds)
    return " Use `.cache()` on the part that is the same in every epoch." if is_lacking else ""


def _prefetching(kinds: set[str]) -> str:
    is_lacking = kinds and "Prefetch" not in kinds
    return " End the pipeline with `.prefetch(tf.data.AUTOTUNE)`." if is_lacking else ""


def _kinds(path: str) -> list[str]:
    """The kinds of stage in a path, from the pipeline's last stage back to this one."""
    return [re.sub(r"V\d+$", "", stage) for stage in path.split("::")]


def _slow_stage(stages: Counter[str], waited_us: float) -> str | None:
    """The slow stage's path. A stage waits for those before it, so the earliest slow one is to blame."""
    longest_us = max(stages.values(), default=0)
    if longest_us <= waited_us / 4:
        return None
    slow = (path for path, us in stages.items() if us >= longest_us / 2)
    path = max(slow, key=lambda path: path.count("::"))
    return None if _kinds(path)[-1] == "Prefetch" else path  # It only waited for a stage that was not seen.
