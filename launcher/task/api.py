"""What a job may import. All of it also works under plain `python`, on one device and without timing."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, SupportsFloat

from launcher.task.tracing import recorder as recording
from launcher.task.tracing.spans import Span
from launcher.text import suggestion, task_name

_MOST_ITEMS = 1e18
_held: list[tuple[dict[str, list[str]], str]] = []  # each open `with launcher.cluster()`, and its target


@contextlib.contextmanager
def using(cluster: dict[str, list[str]], target: str) -> Iterator[None]:
    """Inside the block, `connect`, `devices` and `session` refer to this cluster."""
    _held.append((cluster, target))
    try:
        yield
    finally:
        _held.remove((cluster, target))


def _config() -> dict[str, Any]:
    return {"cluster": _held[-1][0]} if _held else json.loads(os.environ.get("TF_CONFIG") or "{}")


def _target() -> str:
    """The address that a Session connects to. It is empty under plain `python`."""
    if _held:
        return _held[-1][1]
    if "LAUNCH_RUN_DIR" in os.environ and "LAUNCH_TARGET" not in os.environ:
        raise RuntimeError(
            "no task of this cluster is a server; give its jobs `run: server`, or use a spec such as "
            "`cluster: {local: 4}`"
        )
    return os.environ.get("LAUNCH_TARGET", "")


def connect() -> None:
    """Let eager code and `tf.function` use the cluster's devices. Call it before making any tensor."""
    if _target():
        from launcher.task.joining import eager

        config = _config()
        eager.connect(config["cluster"], config.get("task", {}))


def devices(job: str | None = None) -> list[str]:
    """The device name of each task of `job`, or of the whole cluster, in the order of the spec."""
    return devices_of(_config().get("cluster") or {"localhost": [""]}, job)


def devices_of(cluster: dict[str, list[str]], job: str | None) -> list[str]:
    if job is not None and job not in cluster:
        raise ValueError(f"the cluster has no job '{job}'; {suggestion(job, cluster)}")
    names = [name for name in cluster if job in (None, name)]
    return [task_name(name, index) for name in names for index in range(len(cluster[name]))]


def session(graph: Any = None, config: Any = None) -> Any:
    """A `tf.compat.v1.Session` on the cluster, whose variables no other session sees."""
    return session_at(_target(), graph, config)


def session_at(target: str, graph: Any, config: Any) -> Any:
    import tensorflow as tf

    own = tf.compat.v1.ConfigProto(isolate_session_state=True)
    if config is not None:
        own.MergeFrom(config)
    return tf.compat.v1.Session(target, graph, own)


def span(name: str, items: SupportsFloat | None = 0) -> Span:
    """Time a block, or each call of a decorated function. `items` handled in it give the throughput."""
    count = _number(f"items of the span {name}", 0 if items is None else items) if recording.active else 0
    return Span(str(name), count if count and 0 < count < _MOST_ITEMS else 0)


def record(**metrics: SupportsFloat) -> None:
    """Add a point to each named chart of the report: `record(loss=0.3)`."""
    if recorder := recording.active:
        for name, value in metrics.items():
            if (number := _number(f"metric {name}", value)) is not None:
                recorder.record(name, number)


def _number(what: str, value: Any) -> float | None:
    """The value as a float. Anything else gives None and a note, since measuring must not end a job."""
    try:
        return float(value.item() if getattr(value, "ndim", 0) and hasattr(value, "item") else value)
    except Exception:
        if recording.active:
            recording.active.note(
                f"The {what[:80]} got a {type(value).__name__}, not one number; it was left out."
            )
        return None
