"""Watching a script join its cluster, which is where TensorFlow hangs in silence, and open listeners."""

import contextlib
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from launcher import listeners
from launcher.events import Joining
from launcher.job.channel import Channel
from launcher.job.patching import Function, around
from launcher.job.windows import Windows
from launcher.protocol import Serving
from launcher.spec.address import Address


def install(channel: Channel, windows: Windows, closed: bool, servers: list[Any]) -> None:
    """The servers that the script creates are added to `servers`."""
    from tensorflow.core.protobuf.tensorflow_server_pb2 import ServerDef
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client.session import BaseSession
    from tensorflow.python.training.server_lib import Server
    from tensorflow.python.training.session_manager import SessionManager

    joined: weakref.WeakSet[Any] = weakref.WeakSet()

    def lock() -> None:
        if closed and sys.platform == "linux":
            listeners.lock()

    @contextlib.contextmanager
    def joining(addresses: list[str]) -> Iterator[None]:
        channel.send(Joining(False, addresses))
        try:
            yield
        finally:
            channel.send(Joining(True))

    def first_contact(original: Function, session: Any) -> Any:
        target = session.sess_str
        target = target.decode() if isinstance(target, bytes) else target
        if not target.startswith("grpc://") or session in joined:
            return original(session)
        joined.add(session)
        with joining([target.removeprefix("grpc://")]):
            return original(session)

    def connect(original: Function, *args: Any) -> None:
        server = ServerDef.FromString(next(arg for arg in args if isinstance(arg, bytes)))
        _make_client_reachable(server)
        args = tuple(server.SerializeToString() if isinstance(arg, bytes) else arg for arg in args)
        own = server.job_name, server.task_index
        tasks = [(job.name, *task) for job in server.cluster.job for task in job.tasks.items()]
        with joining([address for job, index, address in tasks if (job, index) != own]):
            original(*args)
        lock()
        windows.joined()

    around(BaseSession, "_extend_graph")(first_contact)
    around(BaseSession, "list_devices")(first_contact)
    for name in ("ContextSetServerDef", "ContextSetServerDefWithTimeoutAndRetries", "EnableCollectiveOps"):
        around(pywrap_tfe, f"TFE_{name}")(connect)

    @around(Server, "__init__")
    def create(original: Function, server: Any, *args: Any, start: bool = True, **kwargs: Any) -> None:
        if len(args) == 6:  # `start` was passed by position.
            args, start = args[:-1], args[-1]
        original(server, *args, start=False, **kwargs)
        lock()
        servers.append(server)
        if start:
            server.start()

    @around(SessionManager, "wait_for_session")
    def wait_for_chief(original: Function, manager: Any, *args: Any, **kwargs: Any) -> Any:
        """Tasks start together, so workers always ask just too early, and would then sleep for 30 s."""
        if manager._recovery_wait_secs == 30:
            manager._recovery_wait_secs = 1
        return original(manager, *args, **kwargs)

    @around(Server, "join")
    def join(original: Function, server: Any) -> None:
        """TensorFlow's own never returns either, but no signal handler can run during it."""
        if threading.current_thread() is threading.main_thread():
            channel.send(Serving())
        while True:
            threading.Event().wait(0.5)  # A signal that lands on another thread doesn't wake this one.


def _make_client_reachable(server: Any) -> None:
    """connect_to_cluster lists its caller as `localhost`, which tasks on other hosts would dial in vain."""
    with contextlib.suppress(OSError, ValueError, StopIteration):
        own = next(job.tasks for job in server.cluster.job if job.name == server.job_name == "localhost")
        peers = (Address.parse(text) for job in server.cluster.job for text in job.tasks.values())
        peer = next(address for address in peers if not address.is_loopback)
        family, kind, _, _, destination = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(destination)  # Sends nothing; the kernel only picks our address for that peer.
            if (address := Address.parse(own[server.task_index])).is_loopback:
                own[server.task_index] = str(Address(route.getsockname()[0], address.port))
