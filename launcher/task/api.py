"""What a job may import. All of it also works under plain `python`, on one device and without timing."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, SupportsFloat

from launcher.task.tracing import steps
from launcher.text import suggestion, task_name


def devices(job: str | None = None) -> list[str]:
    """The device name of each task of `job`, or of the whole cluster, in the order of the spec."""
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    return devices_of(cluster or {"localhost": [""]}, job)


def devices_of(cluster: dict[str, list[str]], job: str | None) -> list[str]:
    if job is not None and job not in cluster:
        raise ValueError(f"the cluster has no job '{job}'; {suggestion(job, cluster)}")
    names = [name for name in cluster if job in (None, name)]
    return [task_name(name, index) for name in names for index in range(len(cluster[name]))]


def session(graph: Any = None, config: Any = None) -> Any:
    """A `tf.compat.v1.Session` on the cluster, whose variables no other session sees."""
    if "LAUNCH_RUN_DIR" in os.environ and "LAUNCH_TARGET" not in os.environ:
        raise RuntimeError("no task of this cluster is a server; use a spec such as `cluster: {local: 4}`")
    return session_at(os.environ.get("LAUNCH_TARGET", ""), graph, config)


def session_at(target: str, graph: Any, config: Any) -> Any:
    import tensorflow as tf

    own = tf.compat.v1.ConfigProto(isolate_session_state=True)
    if config is not None:
        own.MergeFrom(config)
    return tf.compat.v1.Session(target, graph, own)


@contextlib.contextmanager
def span(name: str, items: SupportsFloat = 0) -> Iterator[None]:
    """Time a block, or each call of a decorated function. `items` handled in it give the throughput."""
    if recorder := steps.active:
        with steps.Timed(recorder, recorder.step("span", str(name)), float(items)):
            yield
    else:
        yield


def record(**metrics: SupportsFloat) -> None:
    """Add a point to each named chart of the report: `record(loss=0.3)`."""
    for name, value in metrics.items():
        number = float(value)
        if steps.active:
            steps.active.record(name, number)
