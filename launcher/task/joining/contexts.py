"""Hooks around the moment when an eager context joins a cluster."""

import contextlib
import socket
from collections.abc import Callable, Iterable
from typing import Any

from launcher.internals import table
from launcher.internals.hooks import Function
from launcher.spec.address import Address
from launcher.task.channel import Channel
from launcher.task.joining.waiting import waiting_for


def install(channel: Channel, on_joined: Callable[[], None]) -> None:
    def join(original: Callable[[], None], server: Any) -> None:
        own = server.job_name, server.task_index
        tasks = [(job.name, *task) for job in server.cluster.job for task in job.tasks.items()]
        with waiting_for(channel, [address for job, index, address in tasks if (job, index) != own]):
            original()
        on_joined()

    around_joining(join)


def around_joining(wrapper: Callable[[Callable[[], None], Any], None]) -> None:
    """Wraps each join. `wrapper` gets the call that joins, and the ServerDef, which it may change."""
    import tensorflow as tf

    from launcher.internals.collectives import CHUNK_BYTES

    def connect(original: Function, *args: Any) -> None:
        server = tf.train.ServerDef.FromString(next(arg for arg in args if isinstance(arg, bytes)))
        _make_client_reachable(server)
        tuning = server.default_session_config.experimental
        tuning.recv_buf_max_chunk = tuning.recv_buf_max_chunk or CHUNK_BYTES
        changed = (server.SerializeToString() if isinstance(arg, bytes) else arg for arg in args)
        wrapper(lambda: original(*changed), server)

    for name in table.EAGER_JOINING.patches:
        name.around(connect)


def _make_client_reachable(server: Any) -> None:
    """Gives the client a real address. connect_to_cluster lists it as `localhost`, useless to other hosts."""
    peers = [text for job in server.cluster.job for text in job.tasks.values()]
    for own in (job.tasks for job in server.cluster.job if job.name == server.job_name == "localhost"):
        own[server.task_index] = as_seen_by(peers, own[server.task_index])


def as_seen_by(peers: Iterable[str], own: str) -> str:
    with contextlib.suppress(OSError, ValueError, StopIteration):
        peer = next(address for address in map(Address.parse, peers) if not address.is_loopback)
        family, kind, _, _, destination = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(destination)  # Sends nothing; the kernel only picks our address for that peer.
            if (address := Address.parse(own)).is_loopback:
                return str(Address(route.getsockname()[0], address.port))
    return own
