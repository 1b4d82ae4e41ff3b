"""Each traced function's Step, made once, and what the user is told about how it is shared."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import tensorflow as tf

from launcher.collectives import in_graph
from launcher.data_parallel.program import Executable
from launcher.data_parallel.step import Step, Variant
from launcher.internals import tensorflow as internals
from launcher.partition.graph import UnsupportedError
from launcher.partition.messages import Transport
from launcher.partition.work import Work

_ATTRIBUTE = "_launch_step"  # On the function itself, so that the two are freed together.


class Observer(Protocol):
    def shared(self, work: Work, workers: int, rows: int, bytes_summed: int) -> None: ...

    def training(self, way: Literal["shared"]) -> None: ...

    def spent(self, graph_s: float, sums_s: float, plumbing_s: float) -> None: ...

    def regrouped(self, lost_s: float, steps_redone: int) -> None: ...

    def not_shared(self, reason: str) -> None: ...


class Steps:
    def __init__(self, observer: Observer, large_type: str) -> None:
        """Large sums travel in `large_type`."""
        self.observer = observer
        self._transport = Transport(in_graph.all_reduce, tf.as_dtype(large_type))
        self._reported: weakref.WeakSet[Executable] = weakref.WeakSet()

    def of(self, concrete: Any) -> Step | str:
        """The function's Step, or the reason why it cannot be shared."""
        if _ATTRIBUTE not in vars(concrete):
            try:
                vars(concrete)[_ATTRIBUTE] = Step(concrete, self._transport)
            except UnsupportedError as error:
                vars(concrete)[_ATTRIBUTE] = str(error)
        found: Step | str = vars(concrete)[_ATTRIBUTE]
        return found

    def variant(self, step: Step, with_rows: tuple[int, ...], total: int) -> Variant | None:
        try:
            return step.variant(with_rows, total)
        except UnsupportedError as error:
            self.observer.not_shared(str(error))
            return None

    def report_run(self, variant: Variant, workers: int, rows: int, bytes_summed: int) -> None:
        if variant.own not in self._reported:
            self._reported.add(variant.own)
            # Sums on devices are not counted as they go.
            bytes_summed = bytes_summed or sum(each.bytes or 0 for each in variant.partitioned.messages)
            self.observer.shared(variant.partitioned.work, workers, rows, bytes_summed)


def run_alone(concrete: Any, step: Step, inputs: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """Runs a step on the lead only. `arguments` is the result of `step.arguments(inputs)`."""
    return internals.call_as_traced(concrete, inputs) if step.can_run_as_traced else step.run_alone(arguments)


def latest_variant(concrete: Any) -> Variant | None:
    step = vars(concrete).get(_ATTRIBUTE)
    return step.latest if isinstance(step, Step) else None
