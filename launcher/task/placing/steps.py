"""Watching a placed script's steps, to check its names, describe it for the report, and end a trial."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

from launcher.internals import table
from launcher.internals.hooks import Function, around
from launcher.placement import layout
from launcher.records.events import CallState, Measured, Placed
from launcher.records.placement import HOME
from launcher.task.placing import probe
from launcher.task.placing.describing import Description
from launcher.task.placing.placer import Placer
from launcher.task.placing.variables import Variables
from launcher.task.tracing import cost, pace
from launcher.task.tracing.recorder import Recorder
from launcher.task.tracing.sessions import SessionTimer, fetched_ops
from launcher.task.tracing.steps import Step, Timed

_TRACED_CALLS = 3
_LEAST_CALLS, _USUAL_CALLS, _MOST_CALLS = 2, 12, 400
_ENOUGH_S, _SLOW_S, _LONGEST_S = 1.5, 2.5, 10
_PATIENCE = 4  # times as long for a step that trains nothing, since training may follow
_MOST_STEPS = 50
_EAGER_GRADIENTS = 5
_EAGER = "Put the training step in a @tf.function, or use Keras's fit without run_eagerly."


@dataclass
class _Seen:
    found: Description
    trains: bool
    traced: int = 0
    seconds: list[float] = field(default_factory=list)  # of untraced calls


class StepWatch:
    def __init__(self, placer: Placer, variables: Variables, recorder: Recorder, timer: SessionTimer) -> None:
        self._placer, self._variables, self._recorder, self._timer = placer, variables, recorder, timer
        self._seen: dict[Step, _Seen] = {}
        self._runs: dict[Step, tuple[Any, Any]] = {}  # a Session's graph and fetches
        self._rows = 32
        self._sizes: dict[str, int] = {}  # as a Session's trace has them
        self._is_checked = self._has_run_graphs = False
        self._eager_gradients = 0

    def install(self) -> None:
        import tensorflow as tf

        self._recorder.on_call = self._ended
        self._timer.on_stats = self._note_sizes

        @table.SESSION_RUN_FLAT.around
        def run(original: Function, session: Any, handle: Any, fetches: Any, feeds: Any, *args: Any) -> Any:
            if (timed := pace.local.pace.call) and timed.step not in self._seen:
                self._runs[timed.step] = session.graph, fetches
                self._note_rows((feeds or {}).values())
            return original(session, handle, fetches, feeds, *args)

        @table.CALL_FLAT.around
        def call(original: Function, concrete: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if (timed := pace.local.pace.call) and timed.step not in self._seen:
                self._note_rows(inputs)
            return original(concrete, inputs, *args, **kwargs)

        @around(tf.GradientTape, "gradient")
        def gradient(original: Function, *args: Any, **kwargs: Any) -> Any:
            self._eager_gradients += tf.executing_eagerly() and not self._has_run_graphs
            if self._eager_gradients >= _EAGER_GRADIENTS and not self._placer.moves_nothing:
                self._placer.refuse("trains in pure eager code, which has no graph to place", _EAGER)
            return original(*args, **kwargs)

    def finish(self) -> None:
        """Ends the trial, or checks the placement, after the script has ended without an error."""
        placer = self._placer
        if placer.trial:
            done = [(step, seen) for step, seen in self._seen.items() if len(seen.seconds) >= _LEAST_CALLS]
            if done:
                self._end_trial(max(done, key=lambda each: (each[1].trains, sum(each[1].seconds)))[0])
        elif not (placer.moves_nothing or self._has_run_graphs):
            placer.refuse("ran no Session and no tf.function with variables, so nothing was placed", _EAGER)
        elif not self._is_checked:
            placer.check_names()

    def _note_sizes(self, stats: Any) -> None:
        for device in stats.dev_stats if self._placer.trial else ():
            for node in device.node_stats:
                for each in node.output:
                    size = each.tensor_description.allocation_description.requested_bytes
                    self._sizes[f"{node.node_name}:{each.slot}"] = size

    def _note_rows(self, values: Any) -> None:
        shapes = [
            shape for each in values if (shape := getattr(each, "shape", None)) is not None and shape != ()
        ]
        self._rows = next(
            (int(shape[0]) for shape in shapes if getattr(shape, "rank", 1) and shape[0]), self._rows
        )

    def _ended(self, call: Timed) -> None:
        step, trial = call.step, self._placer.trial
        if step.kind in ("span", "loop") or step.thread == "helper":
            return
        self._has_run_graphs = (
            self._has_run_graphs or step.kind == "session" or any(each.variables for each in step.graphs)
        )
        if step not in self._seen and call.call > 1 and len(self._seen) < _MOST_STEPS:
            self._rows = int(call.items) or self._rows
            with pace.tracing():
                self._first_seen(step)
        if trial and (seen := self._seen.get(step)) and not call.is_warming:
            seen.traced += 1
            if call.state is CallState.PLAIN:
                seen.seconds.append((call.ended - call.began) / 1e9)
            elif seen.traced >= _TRACED_CALLS and (seen.trains or seen.traced > _PATIENCE * _USUAL_CALLS):
                self._recorder.windows.stop()
                self._timer.stop()
            if trial.step in ("", step.name) and _is_enough(seen.seconds, 1 if seen.trains else _PATIENCE):
                self._end_trial(step)

    def _first_seen(self, step: Step) -> None:
        placer = self._placer
        if placer.trial and not placer.trial.measures:
            self._seen[step] = _Seen(Description(), trains=step.name == placer.trial.step)
            return
        found = self._describe(step)
        trains = any(node.role == "gradient" for node in found.nodes)
        has_variables = any(node.role == "variable" for node in found.nodes)
        self._seen[step] = _Seen(found, trains)
        if placer.trial or placer.moves_nothing or self._is_checked:
            return
        if trains:
            self._is_checked = True
            placer.check_names()
        if trains or has_variables:
            drawn = layout.of(step.name, found.nodes, placer.placement, found.is_exact)
            placer.channel.send(Placed(drawn))

    def _describe(self, step: Step) -> Description:
        found = Description(self._rows, self._sizes)
        if step in self._runs:
            graph, fetches = self._runs[step]
            found.add_session(graph, cost.needed(fetched_ops(graph, fetches)))
        elif step.graphs:
            largest = max(
                step.graphs, key=lambda each: (len(each.variables), len(each.graph.get_operations()))
            )
            found.add_function(largest.graph, self._variables.held, inlines=True)
        for node in found.nodes:
            if node.type == "Placeholder" and node.role != "variable":  # What is fed comes from here.
                node.role, node.task = "home", HOME
        return found

    def _end_trial(self, step: Step) -> None:
        placer, result = self._placer, Measured(step.name)
        self._recorder.windows.stop()
        self._timer.stop()
        if placer.trial and placer.trial.measures:
            result.nodes, result.chunks = self._seen[step].found.nodes, placer.chunks
            result.was_on_one_task = bool(placer.was_on_one_task)
            try:
                result.probe = probe.measure(placer)
            except Exception as error:
                placer.refuse(
                    f"could not measure the cluster: {error}", "Each task must reach this machine's ports."
                )
        placer.channel.send(result)
        sys.stdout.flush()
        os._exit(0)


def _is_enough(seconds: list[float], patience: int) -> bool:
    count, total = len(seconds) / patience, sum(seconds) / patience
    is_usual = count >= _USUAL_CALLS and (total >= _ENOUGH_S or count >= _MOST_CALLS)
    is_slow = count >= _USUAL_CALLS / 2 and total >= _SLOW_S
    return is_usual or is_slow or (len(seconds) > _LEAST_CALLS and total >= _LONGEST_S)
