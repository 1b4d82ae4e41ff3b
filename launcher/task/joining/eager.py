"""`launcher.connect()`."""

import sys
from typing import Any

from launcher.agent import port_lock
from launcher.spec.address import Address

_connected: dict[str, list[str]] = {}


def connect(cluster: dict[str, list[str]], role: dict[str, Any]) -> None:
    import tensorflow as tf

    if cluster == _connected:  # Connecting again would lose every variable on the cluster.
        return
    others = set(port_lock.socket_fds("self").values())
    own = {"job_name": role["type"], "task_index": role["index"]} if role else {}
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster), **own)
    _connected.clear()
    _connected.update(cluster)
    # It opened a port here. A notebook's own ports, which were open before, are none of our business.
    addresses = (Address.parse(text) for tasks in cluster.values() for text in tasks)
    if sys.platform == "linux" and not role and all(each.is_loopback for each in addresses):
        port_lock.lock(spared=others)
