"""`launcher.connect()`."""

import os
import sys
from typing import Any

from launcher.agent import port_lock
from launcher.spec.address import Address

_connected: dict[str, list[str]] = {}


def connect(cluster: dict[str, list[str]], role: dict[str, Any]) -> None:
    import tensorflow as tf

    if cluster == _connected:  # Connecting again would lose every variable on the cluster.
        return
    wait_for_each_op()
    others = set(port_lock.socket_fds("self").values())
    own = {"job_name": role["type"], "task_index": role["index"]} if role else {}
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster), **own)
    _connected.clear()
    _connected.update(cluster)
    # It opened a port here. A notebook's own ports, which were open before, are none of our business.
    addresses = (Address.parse(text) for tasks in cluster.values() for text in tasks)
    if sys.platform == "linux" and not role and all(each.is_loopback for each in addresses):
        port_lock.lock(spared=others)


def wait_for_each_op() -> None:
    """Or an assignment to a remote variable returns at once, and a function may read it before it is done."""
    os.environ.setdefault("TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE", "false")
