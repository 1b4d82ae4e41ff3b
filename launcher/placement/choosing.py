"""`launch place`: measure, search, run the best few, and keep the fastest."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from launcher import plan
from launcher.errors import InputError
from launcher.placement import costs, measurement, reasons
from launcher.placement.measurement import Measurement, Timing
from launcher.placement.planner import Candidate, Planner
from launcher.records.events import Event, Measured
from launcher.records.placement import HOME, REST, Placement
from launcher.records.protocol import Hello
from launcher.spec import Spec
from launcher.text import duration, short_name, size

_MOST_CANDIDATES = 3
_USUAL_S = 50  # Candidates after the first are left out if they would take us past this.
_IN_DOUBT = 0.8  # of the original's time
_WORTH_CALIBRATING_BYTES = 50e6


class Trials(Protocol):
    planned: Sequence[plan.Task]

    @property
    def hosts(self) -> Mapping[str, Hello]: ...

    def run(
        self, placement: Placement, step: str = "", spread: dict[str, float] | None = None
    ) -> list[Event]: ...


@dataclass
class Tried:
    label: str
    placement: Placement
    timing: Timing
    forecast: Candidate | None = None


@dataclass
class Choice:
    step: str
    tried: list[Tried]
    original: Tried | None  # unless it would not fit
    kept: Tried
    limits: dict[str, float]
    on_one_task: Candidate
    remarks: list[str]


class Chooser:
    def __init__(self, spec: Spec, trials: Trials, say: Callable[[str], None]) -> None:
        self._spec, self._trials, self._say = spec, trials, say
        self._tasks = [task.name for task in trials.planned[:-1]]
        limits = {task.name: spec.cluster[task.job].memory for task in trials.planned[:-1]}
        self._limits = {name: float(limit) for name, limit in limits.items() if limit}
        self._tried: list[Tried] = []
        self._began, self._trial_s = time.monotonic(), 0.0

    def choose(self) -> Choice:
        planner, result = self._measure()
        whole = planner.on_one_task(max(self._tasks, key=lambda task: self._limits.get(task, float("inf"))))
        original = None if whole.overflow else self._try("the original", Placement())
        candidates = planner.candidates(_MOST_CANDIDATES)
        if all(each.overflow for each in candidates):
            self._check_weights(result)
        errors: list[float] = []
        for candidate in candidates:
            is_needed = all(map(self._over, (each for each in self._tried if each.forecast)))
            placement = Placement(candidate.placement.tasks, result.chunks if candidate.is_split else {})
            if all(each.placement.tasks != placement.tasks for each in self._tried):
                number = len(errors) + 1
                if number > 1 and time.monotonic() + self._trial_s > self._began + _USUAL_S and not is_needed:
                    break
                self._try(f"candidate {number}", placement, self._corrected(candidate, errors))
                errors.append(self._tried[-1].timing.step_us / candidate.step_us)
        self._try_other_chunks()
        best = self._best()
        if original and _IN_DOUBT < best.timing.step_us / original.timing.step_us < 1:
            self._run_again(original, best)
        kept = best if not original or best.timing.is_clearly_below(original.timing) else original
        remarks = self._why(kept, original, planner, candidates, whole)
        on_first_task = planner.on_one_task(self._tasks[0])
        return Choice(self._step, self._tried, original, kept, self._limits, on_first_task, remarks)

    def _measure(self) -> tuple[Planner, Measured]:
        """Runs the measuring trial. With memory limits, variables are spread so that no task holds all."""
        most = max(self._limits.values(), default=0)
        spread = {task: self._limits.get(task, most) for task in self._tasks} if self._limits else None
        self._say(
            f"measuring the job {'spread over all tasks' if spread else 'on one task'}, and the cluster"
        )
        placement = Placement({REST: self._tasks[0]})
        found = Measurement(self._trials.run(placement, spread=spread))
        result = found.result
        if not (result and result.probe and (timing := found.timing(result.step))):
            raise InputError(
                "the job ended before any step had run six times, so there is nothing to measure. A step is "
                "a Session.run, a tf.function or a batch of Keras's fit; pure eager code cannot be placed."
            )
        self._step, self._was_on_one_task = result.step, result.was_on_one_task
        if not (calls := found.traced_calls(result.step)):
            raise InputError(
                f"{result.step} could not be traced: it has over 50,000 ops, or runs in a tf.function on "
                "attached servers. Measure with shorter sequences or another back end, or write the "
                "file by hand."
            )
        cluster = measurement.cluster(self._spec, self._trials.planned, self._trials.hosts, result.probe)
        paces = {
            task: (pool, cluster.lanes[pool], speed)
            for task, pool, speed in zip([*self._tasks, HOME], cluster.pools, cluster.speeds, strict=True)
        }
        op_us = costs.of_ops(result.nodes, [ops for _, _, ops in calls], paces)
        planner = Planner(result.nodes, op_us, cluster, self._tasks)
        # Before the first op on a server, a call hands out its work; after the last, it takes about as long.
        lead_in = [min(op.start for op in ops if op.task != HOME) - start for start, _, ops in calls]
        planner.calibrate(
            timing.step_us, max(result.probe.call_us, statistics.median(lead_in)) + timing.gap_us
        )
        if spread:
            self._allow_for_runtime(planner, found.idle_bytes(), timing)
        else:
            self._tried.append(Tried("one task", placement, timing))
        return planner, result

    def _allow_for_runtime(self, planner: Planner, idle_bytes: float, timing: Timing) -> None:
        """Lowers the memory limits by what TensorFlow itself takes, and by its allocator's overhead."""
        estimates, cluster = planner.memory_as_measured(), planner.cluster
        needed = sum(estimates[task] for task in self._tasks)
        ratios = [
            (timing.peak_bytes[task] - idle_bytes) / estimates[task]
            for task in self._tasks
            if estimates[task] > _WORTH_CALIBRATING_BYTES and task in timing.peak_bytes
        ]
        for ratio in (max(1, statistics.median(ratios or [1])), 1):
            limits = [(limit - idle_bytes) / ratio for limit in cluster.limits]
            if min(limits) > 0 and sum(limits[:-1]) > needed:
                cluster.limits = limits
                return

    def _check_weights(self, result: Measured) -> None:
        variables = [node for node in result.nodes if node.role == "variable"]
        total = sum(node.sizes[0] for node in variables)
        largest = max(variables, key=lambda node: node.sizes[0], default=None)
        room = [self._limits.get(task, float("inf")) for task in self._tasks]
        if largest and largest.sizes[0] > max(room):
            raise InputError(
                f"{largest.path} alone is {size(largest.sizes[0])}, over any task's `memory`; raise that"
            )
        if total > sum(room):
            raise InputError(
                f"the variables take {size(total)}, and the tasks have {size(sum(room))}; "
                "add tasks, or raise `memory`"
            )

    def _corrected(self, candidate: Candidate, errors: list[float]) -> Candidate:
        """Scales a prediction by how far off the earlier candidates' predictions were."""
        factor = statistics.fmean(errors or [1])
        busy_us = {task: micros * factor for task, micros in candidate.busy_us.items()}
        return replace(candidate, step_us=candidate.step_us * factor, busy_us=busy_us)

    def _try(self, label: str, placement: Placement, forecast: Candidate | None = None) -> Tried:
        self._say(
            f"running {label}" + (f", predicted at {duration(forecast.step_us / 1000)}" if forecast else "")
        )
        self._tried.append(Tried(label, placement, self._time(placement), forecast))
        return self._tried[-1]

    def _try_other_chunks(self) -> None:
        """Tries other numbers of chunks. They change the graph, so the simulator cannot predict them."""
        split = [each for each in self._tried if each.placement.chunks]
        if best := min(split, key=lambda each: each.timing.step_us, default=None):
            for factor, how in ((0.5, "half"), (2, "twice")):
                chunks = {name: max(1, int(count * factor)) for name, count in best.placement.chunks.items()}
                if chunks != best.placement.chunks:
                    other = self._try(
                        f"{best.label}, {how} the chunks", Placement(best.placement.tasks, chunks)
                    )
                    if other.timing.step_us < best.timing.step_us:
                        return

    def _run_again(self, *rivals: Tried) -> None:
        """Times both rivals again. A machine's speed drifts, so one run each cannot show a small gain."""
        if rivals[1].timing.is_clearly_below(rivals[0].timing):
            for each in rivals:
                self._say(f"running {each.label} again")
                again = self._time(each.placement)
                each.timing = replace(again, calls=each.timing.calls + again.calls)

    def _time(self, placement: Placement) -> Timing:
        began, events = time.monotonic(), self._trials.run(placement, self._step)
        self._trial_s = time.monotonic() - began
        if not (timing := Measurement(events).timing(self._step)):
            raise InputError(f"the job did not run {self._step} this time; it must do the same at each start")
        return timing

    def _best(self) -> Tried:
        placed = [each for each in self._tried if each.placement.tasks]
        fitting = [each for each in placed if not self._over(each)]
        return min(fitting or placed, key=lambda each: each.timing.step_us)

    def _over(self, tried: Tried) -> list[str]:
        return [task for task, limit in self._limits.items() if tried.timing.peak_bytes.get(task, 0) > limit]

    def _why(
        self,
        kept: Tried,
        original: Tried | None,
        planner: Planner,
        candidates: list[Candidate],
        whole: Candidate,
    ) -> list[str]:
        found = []
        if not original:
            needed = size(sum(whole.memory.values()))
            found.append(
                f"The model's tensors need about {needed}, which no one task has room for, so it is spread."
            )
        elif kept is original:
            alone = next((each.timing for each in self._tried if each.label == "one task"), None)
            alone = None if self._was_on_one_task else alone
            why = reasons.for_no_gain(planner, candidates, whole, original.timing, alone)
            found.append(f"No placement was clearly faster: {why}.")
        for task in self._over(kept):
            peak, limit = size(kept.timing.peak_bytes[task]), size(self._limits[task])
            found.append(
                f"warning: {short_name(task)} took {peak} with TensorFlow itself; its `memory` is {limit}."
            )
        return found
