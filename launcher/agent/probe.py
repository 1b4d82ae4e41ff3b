"""Asking a TensorFlow server over gRPC whether it is ready, who it is, and whether it still answers."""

import contextlib
import re
import time
from collections.abc import Callable

import grpc

from launcher.records.events import Message
from launcher.records.protocol import Lost, Probe, Ready, Refused
from launcher.task.orders import GRPC_GREETING
from launcher.text import task_name

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new server would inherit the back-off of the lost one.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
]
_DEVICE = re.compile(rb"/job:(\w+)/replica:\d+/task:(\d+)/")
_GONE_AFTER_S = 1
_LAST_ANSWER_S = 1.5


class Server:
    def __init__(self, address: str, password: str = "") -> None:
        greeting = [(GRPC_GREETING, password)] if password else []
        self._channel = grpc.insecure_channel(address, [*_OPTIONS, *greeting])

    def close(self) -> None:
        self._channel.close()

    def identify(self, timeout: float, wait: bool = True) -> str | None:
        """The name of the task that answers, or None. A TCP connect would succeed too early."""
        try:
            reply = self._call("GetStatus", timeout, wait_for_ready=wait)
        except grpc.RpcError as error:
            foreign = error.code() == grpc.StatusCode.UNIMPLEMENTED
            return "a gRPC server that is not TensorFlow's" if foreign else None
        device = _DEVICE.search(reply)
        return task_name(device[1].decode(), int(device[2])) if device else None

    def ping(self, timeout: float) -> grpc.StatusCode:
        """A live server answers UNIMPLEMENTED. Unlike GetStatus, that does not queue behind busy ops."""
        try:
            self._call("LaunchLiveness", timeout, wait_for_ready=False)
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.UNIMPLEMENTED

    def _call(self, method: str, timeout: float, wait_for_ready: bool) -> bytes:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        call = self._channel.unary_unary(f"/tensorflow.WorkerService/{method}")
        return call(b"", timeout=timeout, wait_for_ready=wait_for_ready)


def watch(
    probe: Probe, password: str, is_wanted: Callable[[], bool], send: Callable[[Message], None]
) -> None:
    """Report one server ready, and then when it is lost. With `once`, ask a single time."""
    with contextlib.closing(Server(probe.address, password)) as server:
        _watch(server, probe, is_wanted, lambda message: send(message) if is_wanted() else None)


def _watch(
    server: Server, probe: Probe, is_wanted: Callable[[], bool], send: Callable[[Message], None]
) -> None:
    freeze_timeout = probe.freeze_timeout
    gone = f"went away: nothing answers at {probe.address} any more"
    if probe.once:
        if server.ping(_LAST_ANSWER_S) != grpc.StatusCode.UNIMPLEMENTED:
            send(Lost(gone, probe.incarnation, task=probe.task))
        return
    while (name := server.identify(timeout=10)) is None and is_wanted():
        time.sleep(0.1)
    if name != probe.task:
        reason = f"{probe.address} is {name}; give each task the address that its server was started with"
        send(Refused(reason, task=probe.task))
        return
    send(Ready(probe.incarnation, task=probe.task))
    interval = min(0.25 if probe.attached else 1, freeze_timeout / 4)
    silent_s, was_refused = 0.0, False
    while is_wanted():
        began = time.monotonic()
        status = server.ping(timeout=2 * interval)
        time.sleep(max(0, began + interval - time.monotonic()))
        # Capped, so that a laptop's sleep does not count as silence.
        waited_s = min(time.monotonic() - began, 3 * interval)
        silent_s = 0 if status == grpc.StatusCode.UNIMPLEMENTED else silent_s + waited_s
        was_refused = bool(silent_s) and (was_refused or status == grpc.StatusCode.UNAVAILABLE)
        # Nobody sees an attached server exit, so a closed port has to stand for that.
        if probe.attached and was_refused and silent_s >= _GONE_AFTER_S:
            reason = gone
        elif silent_s >= freeze_timeout:
            reason = f"froze or was cut off: no answer at {probe.address} for {freeze_timeout:g} s"
        else:
            continue
        send(Lost(reason, probe.incarnation, task=probe.task))
        return
