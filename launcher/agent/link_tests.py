"""Both ends of `launch doctor`'s test of a link, on the very ports that the tasks would use.

A caller first sends the token of the host that it means. It then gets its pings back, or is told how fast its
bytes arrived. Nothing else is ever served.
"""

import contextlib
import errno
import hmac
import select
import socket
import struct
import time

from launcher.agent.background import in_background
from launcher.guard import sockets
from launcher.records.protocol import Dial, Dialled, LinkFault

_PATIENCE_S = 4  # A SYN that is lost by chance is sent again after 1 s and after 3 s.
_REFUSED_FOR_S = 1.5  # A Kubernetes Service needs a moment to find its pod.
_PINGS = 10
_WARM_UP_S, _MEASURED_S = 0.1, 0.25
_PING, _FLOOD = b"p", b"f"
_RATE = struct.Struct("!d")


class Listeners:
    def __init__(self, ports: list[int], token: str) -> None:
        self._token = token.encode()
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        self._sockets = [
            socket.create_server(("", port), family=family, dualstack_ipv6=family == socket.AF_INET6)
            for port in ports
        ]
        for each in self._sockets:
            in_background(self._accept, each)

    def close(self) -> None:
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake the thread that accepts.

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(self._serve, listener.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            _prepare(sock)
            if hmac.compare_digest(_read(sock, len(self._token)), self._token):
                while (request := sock.recv(1)) == _PING:
                    sock.sendall(_PING)
                if request == _FLOOD:
                    sock.sendall(_RATE.pack(_rate_of_arrival(sock)))
                    while sock.recv(1 << 20):  # Closing on unread bytes could destroy that answer.
                        pass


def dial(order: Dial) -> Dialled:
    answer = Dialled(order.peer, sorted(sockets.resolve(order.name)), port=order.ports[0])
    if not answer.addresses:
        answer.fault = "unknown name"
    elif not order.is_self and all(map(sockets.is_loopback, answer.addresses)):
        answer.fault = "loopback"
    else:
        answer.source = _source_for(answer.addresses[0], answer.port)
        answer.fault = _test(order, answer)
    return answer


def _test(order: Dial, answer: Dialled) -> LinkFault | None:
    for port in order.ports:
        answer.port = port
        try:
            sock = _connect(order.name, port)
        except OSError as error:
            known: dict[int | None, LinkFault] = {None: "no answer", errno.ECONNREFUSED: "refused"}
            return known.get(error.errno, "no route")
        with sock:
            try:
                _prepare(sock)
                sock.sendall(order.token.encode())
                times = [_ping(sock) for _ in range(_PINGS if port == order.ports[0] else 1)]
            except OSError:
                return "stranger"
            if port == order.ports[0]:
                answer.latency_s = min(times)
                answer.bytes_per_s = _flood(sock) if order.measures else None
    return "stalls" if answer.bytes_per_s == 0 else None


def _connect(name: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _REFUSED_FOR_S
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((name, port), _PATIENCE_S)
        time.sleep(0.25)
    return socket.create_connection((name, port), _PATIENCE_S)


def _source_for(address: str, port: int) -> str:
    """Connecting a UDP socket picks a route, and sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((address, port))
        return sockets.plain(sock.getsockname()[0])
    return ""


def _prepare(sock: socket.socket) -> None:
    sock.settimeout(_PATIENCE_S)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)


def _read(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data))):
            raise ConnectionError
        data += more
    return data


def _ping(sock: socket.socket) -> float:
    began = time.perf_counter()
    sock.sendall(_PING)
    if _read(sock, 1) != _PING:
        raise ConnectionError
    return time.perf_counter() - began


def _flood(sock: socket.socket) -> float:
    """Measures the bandwidth: the bytes a second that reached the other end, or 0 if none did."""
    data, deadline = _FLOOD * (1 << 20), time.monotonic() + 2 * _PATIENCE_S
    events = select.poll()
    events.register(sock, select.POLLIN | select.POLLOUT)
    with contextlib.suppress(OSError):
        # What is still unsent when the socket closes is dropped, and does not disturb the next test.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.sendall(_FLOOD)
        while time.monotonic() < deadline:
            for _, event in events.poll(100):
                if event != select.POLLOUT:
                    return float(_RATE.unpack(_read(sock, _RATE.size))[0])
                sock.send(data)
    return 0


def _rate_of_arrival(sock: socket.socket) -> float:
    """Bytes a second, measured after TCP's slow start and a rate limit's first burst."""
    buffer, count = bytearray(1 << 20), 0
    try:
        began = time.perf_counter()
        while sock.recv_into(buffer) and time.perf_counter() - began < _WARM_UP_S:
            pass
        began = time.perf_counter()
        while (more := sock.recv_into(buffer)) and time.perf_counter() - began < _MEASURED_S:
            count += more
    except TimeoutError:
        return 0
    return (count + more) / (time.perf_counter() - began)
