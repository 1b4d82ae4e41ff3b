"""The workers of one host. They sum through shared memory, and wait for each other on Unix sockets.

Neither is in any file system, so nothing is left after a kill, and the size of /dev/shm doesn't matter.
A peer that is lost closes its socket, which ends every wait for it with an OSError.
"""

import contextlib
import functools
import itertools
import mmap
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from launcher.collectives import encoding

SLOT_BYTES = 1 << 22  # the most that is summed at once
_SMALL_BYTES = 1 << 18  # of all workers' vectors together
_NUMBER = struct.Struct("q")
_CREDENTIALS = struct.Struct("iII")
_BUFFER_BYTES = 1 << 22


class Host:
    """One worker's connections within a host. Rank 0, the leader, has a socket to each of the others."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self._size = rank, size
        self._socket = socket.socket(socket.AF_UNIX)  # The leader listens on it.
        self._socket.settimeout(None)  # The script may have set a default.
        self._peers: dict[int, socket.socket] = {}
        self._is_closed = False

    def listen(self) -> str:
        """Returns the socket's name for `connect`. The kernel chooses it, so nobody can take it first."""
        self._socket.bind("")
        self._socket.listen(socket.SOMAXCONN)
        return bytes(self._socket.getsockname()).hex()

    def accept_all(self) -> None:
        memory = os.memfd_create("tf-launch sums")
        try:
            os.ftruncate(memory, 2 * (self._size + 1) * SLOT_BYTES)
            self._map(memory)
            while len(self._peers) < self._size - 1 and not self._is_closed:
                (peer := self._socket.accept()[0]).settimeout(None)
                if not _is_our_user(peer):
                    peer.close()
                    continue
                self._peers[_receive_number(peer)] = _with_large_buffer(peer)
                socket.send_fds(peer, [b"."], [memory], socket.MSG_NOSIGNAL)
        finally:
            os.close(memory)
        self._socket.shutdown(socket.SHUT_RDWR)
        self._check_open()

    def connect(self, name: str) -> None:
        self._socket.connect(bytes.fromhex(name))
        self._check_open()
        if not _is_our_user(self._socket):  # The leader is gone, and a stranger has taken its name.
            raise ConnectionRefusedError
        self._peers[0] = _with_large_buffer(self._socket)
        self._socket.sendall(_NUMBER.pack(self.rank), socket.MSG_NOSIGNAL)
        if not (fds := socket.recv_fds(self._socket, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]):
            raise ConnectionResetError
        self._map(fds[0])
        os.close(fds[0])

    def all_reduce(self, vector: Any, out: Any, between_hosts: Callable[[Any], Any] | None) -> None:
        """Fills `out` with the sum, to the same bits on all workers. The leader calls `between_hosts`."""
        *slots, total = next(self._banks)[:, : vector.nbytes].view(vector.dtype)
        if not between_hosts and (self._size == 2 or vector.nbytes * self._size <= _SMALL_BYTES):
            # Each worker adds up the whole vector instead of one segment, which saves a barrier.
            slots[self.rank][:] = vector
            self._barrier(vector.nbytes)
            return _add(slots, out)
        begin, end = (len(vector) * each // self._size for each in (self.rank, self.rank + 1))
        slots[self.rank][:begin], slots[self.rank][end:] = vector[:begin], vector[end:]
        self._barrier(vector.nbytes)
        slots[self.rank] = vector
        _add([slot[begin:end] for slot in slots], total[begin:end])
        self._barrier(0)
        if between_hosts:
            if not self.rank:
                total[:] = between_hosts(total)
            self._barrier(0)
        out[:] = total

    def send(self, rank: int, value: object) -> None:
        """Sends a value from the leader to another worker, or from that worker to the leader."""
        pieces = encoding.encode(value)
        pieces.insert(0, memoryview(_NUMBER.pack(sum(map(len, pieces)))))
        for is_small, run in itertools.groupby(pieces, lambda piece: len(piece) < 1 << 16):
            for data in [b"".join(run)] if is_small else run:
                self._peers[rank].sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, rank: int) -> Any:
        data = np.empty(_receive_number(self._peers[rank]), np.uint8)
        _fill(self._peers[rank], data.data)
        return encoding.decode(data)

    def abort(self) -> None:
        """Ends all waits on this worker's sockets. Any thread may call it."""
        self._is_closed = True
        for each in [self._socket, *self._peers.values()]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()
        for each in [self._socket, *self._peers.values()]:
            each.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionAbortedError

    def _map(self, memory: int) -> None:
        # Double buffering: a fast worker may begin the next sum while a slow one still reads the last.
        banks = np.frombuffer(mmap.mmap(memory, 0), np.uint8).reshape(2, -1, SLOT_BYTES)
        self._banks = itertools.cycle(banks)

    def _barrier(self, tag: int) -> None:
        """Waits for all workers of the host, and raises if their tags differ."""
        peers, message = self._peers.values(), _NUMBER.pack(tag)
        speaks_first = len(peers) == 1
        for peer in peers if speaks_first else ():
            peer.sendall(message, socket.MSG_NOSIGNAL)
        if any(_receive_number(peer) != tag for peer in peers):
            raise RuntimeError("the workers' sums are out of step: they differ in length")
        for peer in () if speaks_first else peers:
            peer.sendall(message, socket.MSG_NOSIGNAL)


def _add(vectors: list[Any], out: Any) -> None:
    with np.errstate(all="ignore"):
        functools.reduce(functools.partial(np.add, out=out), vectors)


def _is_our_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _with_large_buffer(peer: socket.socket) -> socket.socket:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return peer


def _receive_number(peer: socket.socket) -> int:
    _fill(peer, memoryview(data := bytearray(_NUMBER.size)))
    return int(_NUMBER.unpack(data)[0])


def _fill(peer: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := peer.recv_into(buffer, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("a worker has left the group")
        buffer = buffer[count:]
