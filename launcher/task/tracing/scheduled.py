"""ClusterCoordinator.schedule returns at once; the step is a worker's thread seeing it through.

Needs `cluster_coordinator.Worker._process_closure`.
"""

from typing import Any

from launcher.task.hooks import Function, around
from launcher.task.tracing.functions import timed
from launcher.task.tracing.steps import Recorder


def install(recorder: Recorder) -> None:
    from tensorflow.python.distribute.coordinator.cluster_coordinator import Worker

    @around(Worker, "_process_closure")
    def process_closure(original: Function, worker: Any, closure: Any) -> Any:
        function = getattr(closure, "_concrete_function", None)
        name = function.graph.name if function is not None else "scheduled"
        return timed(recorder, function, name, original, worker, closure)
