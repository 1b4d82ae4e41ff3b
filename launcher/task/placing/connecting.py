"""Joining a script for one machine to the cluster."""

import socket
from typing import Any

from launcher.internals import table
from launcher.internals.hooks import Function, around
from launcher.task.joining import contexts, eager
from launcher.task.placing.placer import Placer

_masters: list[tuple[Any, str]] = []


def install(placer: Placer) -> None:
    import tensorflow as tf

    from launcher.internals import tensorflow as internals

    eager.wait_for_each_op()
    has_begun = False

    @table.ENSURE_INITIALIZED.around
    def start(original: Function, own: Any) -> None:
        """Connects at the first op and no earlier, since the script may first set its threads and devices."""
        nonlocal has_begun
        if not has_begun and internals.is_eager_by_default():
            has_begun = True
            with internals.eager_mode():
                eager.connect(placer.cluster, {})
        original(own)

    is_ours = False

    def connect_once(original: Function, *args: Any, **kwargs: Any) -> None:
        nonlocal is_ours, has_begun
        if not is_ours:
            is_ours = has_begun = True
            original(tf.train.ClusterSpec(placer.cluster))

    for module in {tf.config, tf.compat.v1.config, tf.compat.v2.config}:
        around(module, "experimental_connect_to_cluster")(connect_once)

    @table.MAKE_STRATEGY.around
    def make_strategy(original: Function, strategy: Any, *args: Any) -> None:
        if not isinstance(strategy, table.DEFAULT_STRATEGY.get() | table.DEFAULT_STRATEGY_V1.get()):
            _refuse_strategy(placer, type(strategy).__name__)
        original(strategy, *args)

    # These two would fail before they call the constructor of their base class.
    for name in ("MultiWorkerMirroredStrategy", "ParameterServerStrategy"):
        around(getattr(tf.distribute, name), "__init__")(
            lambda *_, name=name, **__: _refuse_strategy(placer, name)
        )


def _refuse_strategy(placer: Placer, name: str) -> None:
    placer.refuse(
        f"makes a {name}, which places the model itself, so it cannot be placed",
        "Remove the strategy, or run without a placement.",
    )


def own_master(placer: Placer, config: Any) -> tuple[str, Any]:
    """A Session's target and config. The script's process joins as a task, and keeps its input and files."""
    import tensorflow as tf

    if not _masters:
        with socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET) as held:
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("", 0))
            peers = (address for tasks in placer.cluster.values() for address in tasks)
            address = contexts.as_seen_by(peers, f"localhost:{held.getsockname()[1]}")
            # A Session may not give its master the name that the master began with.
            _masters.append((tf.distribute.Server({"script": [address]}, protocol="grpc"), address))
    own, address = tf.compat.v1.ConfigProto(), _masters[0][1]
    if config is not None:
        own.CopyFrom(config)
    cluster = tf.train.ClusterSpec({**placer.cluster, "localhost": [address]})
    own.cluster_def.CopyFrom(cluster.as_cluster_def())
    return f"grpc://{address}", own
