"""Timing every `Session.run`, and tracing a sample of them."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.events import Interval, Notice, TraceMode
from launcher.task.channel import Channel
from launcher.task.hooks import Function, around
from launcher.task.tracing import step_stats
from launcher.task.tracing.sampling import OP_BUDGET, Schedule
from launcher.task.tracing.steps import OTHERS, Recorder, Step
from launcher.text import listing

# The first call warms up and is traced only in case there is no other. Large graphs get one more, not four.
_FIRST_TRACED_CALLS = 5
_LARGE_TRACE_OPS = 5000


class SessionTimer:
    def __init__(self, channel: Channel, recorder: Recorder, mode: TraceMode) -> None:
        self._channel, self._recorder, self._mode = channel, recorder, mode
        self._ops_left = OP_BUDGET[mode]
        self._schedules: dict[Step, Schedule] = {}
        self._large: set[Step] = set()
        self._graph = 0, 0

    def install(self) -> None:
        from tensorflow.core.protobuf import config_pb2
        from tensorflow.python.client.session import BaseSession

        self._protos = config_pb2

        @around(BaseSession, "run")
        def run(
            original: Function,
            session: Any,
            fetches: Any,
            feed_dict: Any = None,
            options: Any = None,
            run_metadata: Any = None,
        ) -> Any:
            def call(options: Any, run_metadata: Any) -> Any:
                return original(session, fetches, feed_dict, options, run_metadata)

            return self._timed(session, self._step(fetches), call, options, run_metadata)

        @around(BaseSession, "make_callable")
        def make_callable(
            original: Function,
            session: Any,
            fetches: Any,
            feed_list: Any = None,
            accept_options: bool = False,
        ) -> Any:
            if feed_list:  # TensorFlow sends these through run().
                return original(session, fetches, feed_list, accept_options)
            call, step = original(session, fetches, feed_list, True), self._step(fetches)
            return lambda options=None, run_metadata=None: self._timed(
                session, step, call, options, run_metadata
            )

        @around(BaseSession, "_make_callable_from_options")
        def make_fixed_callable(original: Function, session: Any, options: Any) -> Any:
            """Keras in graph mode uses these. Their options are fixed, so they are timed but not traced."""
            call, step = original(session, options), self._step([*options.fetch, *options.target])

            def timed(*args: Any, **kwargs: Any) -> Any:
                began = time.perf_counter_ns()
                result = call(*args, **kwargs)
                self._recorder.add(step, time.perf_counter_ns() - began)
                return result

            return timed

    def _step(self, fetches: Any) -> Step:
        names = tuple(_names(fetches))
        if step := self._recorder.known("session", names):
            return step
        label = listing([name.removesuffix(":0") for name in dict.fromkeys(names)], 3)
        return self._recorder.step("session", f"run({label})", names)

    def _timed(self, session: Any, step: Step, call: Function, options: Any, metadata: Any) -> Any:
        number = step.calls = step.calls + 1
        self._recorder.windows.session_used()
        before, self._graph = self._graph, (id(session.graph), session.graph.version)
        grew = before[0] == self._graph[0] and before[1] < self._graph[1]
        if self._wants_trace(step, number) and isinstance(options, self._protos.RunOptions | None):
            return self._traced(step, number, call, options, metadata, grew)
        began = time.perf_counter_ns()
        result = call(options, metadata)
        self._recorder.add(step, time.perf_counter_ns() - began, grew=grew)
        return result

    def _wants_trace(self, step: Step, number: int) -> bool:
        if self._ops_left <= 0 or step.name.startswith(OTHERS):
            return False
        first_calls = 2 if step in self._large else _FIRST_TRACED_CALLS
        return number <= first_calls or step not in self._schedules or self._schedules[step].is_due()

    def _traced(
        self, step: Step, number: int, call: Function, options: Any, metadata: Any, grew: bool
    ) -> Any:
        our_options, our_metadata = self._protos.RunOptions(), self._protos.RunMetadata()
        if options is not None:
            our_options.CopyFrom(options)
        user_traces = bool(our_options.trace_level)
        our_options.trace_level = our_options.FULL_TRACE  # A remote session ignores every lower level.
        start, began = time.time_ns() // 1000, time.perf_counter_ns()
        result = call(our_options, our_metadata)
        nanoseconds = time.perf_counter_ns() - began
        self._recorder.add(step, nanoseconds, grew=grew)
        interval = Interval(step.name, number, start, start + nanoseconds // 1000)
        self._channel.safely(self._send, step, interval, our_metadata.step_stats)
        if metadata is not None:
            if not user_traces:
                our_metadata.ClearField("step_stats")
            metadata.CopyFrom(our_metadata)
        # Tracing slows the step itself by up to a fifth.
        cost_s = (time.perf_counter_ns() - began - 0.8 * nanoseconds) / 1e9
        self._schedules.setdefault(step, Schedule(self._mode)).traced(cost_s)
        return result

    def _send(self, step: Step, interval: Interval, stats: Any) -> None:
        trace = step_stats.to_trace(stats, interval, self._channel.task)
        self._channel.send(trace)
        if len(trace.ops) > _LARGE_TRACE_OPS:
            self._large.add(step)
        self._ops_left -= len(trace.ops) + 2
        if self._ops_left <= 0 and self._mode == "all":
            self._channel.send(Notice(f"tracing stopped at its limit of {OP_BUDGET['all']:,} ops"))


def _names(fetches: Any) -> Iterator[str]:
    """Not tf.nest: it sorts a dict's keys, and MonitoredSession uses hooks as keys."""
    if isinstance(fetches, str):
        yield fetches
    elif isinstance(fetches, Mapping | list | tuple):
        for fetch in fetches.values() if isinstance(fetches, Mapping) else fetches:
            yield from _names(fetch)
    else:
        name = getattr(fetches, "name", None)
        yield name if isinstance(name, str) else type(fetches).__name__
