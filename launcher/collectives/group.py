"""A group of workers and its collectives: all-reduce, all-gather, broadcast and barrier."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from launcher.collectives import encoding, host, network
from launcher.internals.collectives import EagerContext

if TYPE_CHECKING:
    from launcher.collectives.on_devices import DeviceSums

_Value = TypeVar("_Value")
_LAST_MESSAGE_S = 2


class Store(Protocol):
    """A key-value store that all workers reach. The first value that is offered for a key stands."""

    def offer(self, key: str, value: str) -> str | None: ...

    def wait(self, key: str, timeout: float | None = None) -> str | None: ...

    def watch(self, key: str, callback: Callable[[str | None], None]) -> None: ...


class Group:
    """Workers by rank, the lead first. After a loss or an `abort`, every call raises UnavailableError."""

    def __init__(self, names: Sequence[str], machines: Sequence[str], rank: int) -> None:
        self.names, self.rank, self.size, self.is_lead = names, rank, len(names), not rank
        self.is_broken = False  # A call has failed because of a loss or an abort.
        self._is_aborted, self._wake = False, threading.Event()
        self.on_devices: DeviceSums | None = None  # If set, it does the steps' sums instead.
        self.bytes_summed = 0
        self.waited_s = 0.0  # in sums
        machines = machines if sys.platform == "linux" else names  # Elsewhere there is no memfd.
        self._hosts = len(set(machines))
        self.spans_hosts = self._hosts > 1
        self._local_ranks = [at for at, each in enumerate(machines) if each == machines[rank]]
        count = len(self._local_ranks)
        self._host = host.Host(self._local_ranks.index(rank), count) if count > 1 else None
        self._most_bytes = host.SLOT_BYTES if self._hosts < self.size else network.MOST_BYTES
        self._context: EagerContext | None = None
        self._senders: dict[int, network.Sender] = {}
        self._receiver: network.Receiver | None = None
        self._aborting = threading.Lock()

    def join(self, store: Store, generation: int, context: EagerContext | None) -> None:
        """Connects to the others. Each group has its own `generation`, and between hosts needs a context."""
        self._generation = generation
        with self._aborting:
            self._context = None if self._is_aborted else context
        if context:
            self._network = network.Network(context, generation, self._hosts)
        with self._breaking_on_error():
            key = f"group {generation} host {self._local_ranks[0]}"
            if self._host and self._host.rank:
                store.watch(key, lambda _: self._wake.set())
                self._wake.wait()
                self._check()
                self._host.connect(store.wait(key) or "")
            elif self._host:
                store.offer(key, self._host.listen())
                self._host.accept_all()

    def is_remote(self, rank: int) -> bool:
        return rank not in self._local_ranks

    def all_reduce(self, vector: Any, out: Any) -> None:
        """Fills `out`, which may be `vector` itself, with the sum of the workers' vectors."""
        self.bytes_summed += vector.nbytes
        between_hosts = self._network.all_reduce if self.spans_hosts else None
        began = time.perf_counter()
        with self._breaking_on_error():
            for start in range(0, len(vector), length := self._most_bytes // vector.itemsize):
                part = slice(start, start + length)
                if self._host:
                    self._host.all_reduce(vector[part], out[part], between_hosts)
                else:
                    out[part] = between_hosts(vector[part]) if between_hosts else vector[part]
        self.waited_s += time.perf_counter() - began

    def all_gather_ints(self, row: Sequence[int]) -> Any:
        """Each worker's row of numbers, by rank, in one message."""
        rows = np.zeros((self.size, len(row)), np.int64)
        rows[self.rank] = row
        self.all_reduce(rows.ravel(), rows.ravel())
        return rows

    def all_gather(self, value: _Value) -> list[_Value]:
        pieces = encoding.encode(value)
        starts = [0, *np.cumsum(self.all_gather_ints([sum(map(len, pieces))])[:, 0]).tolist()]
        data = encoding.joined([memoryview(bytes(starts[self.rank])), *pieces], starts[-1])
        self.all_reduce(data.view(np.int32), data.view(np.int32))
        return [value if at == self.rank else encoding.decode(data[starts[at] :]) for at in range(self.size)]

    def broadcast(self, value: _Value) -> _Value:
        """Returns the lead's value on every worker."""
        found: Any = self.all_gather(value if self.is_lead else None)[0]
        return value if self.is_lead else found

    def barrier(self) -> None:
        self.all_gather_ints([0])

    def send(self, rank: int, value: object) -> None:
        """Sends a value from the lead to one worker. None ends that worker's stream of values."""
        with self._breaking_on_error():
            if self._host and not self.is_remote(rank):
                return self._host.send(self._local_ranks.index(rank), value)
            if rank not in self._senders:
                self._senders[rank] = network.Sender(self._network.context, self._generation, rank)
            self._senders[rank].send(value)

    def receive(self, on_arrival: Callable[[Any], None] = lambda _: None) -> Any:
        """The next value that the lead has sent to this worker. `on_arrival` may see it earlier."""
        with self._breaking_on_error():
            if self._host and not self.is_remote(0):
                on_arrival(value := self._host.receive(0))
                return value
            if not self._receiver:
                self._receiver = network.Receiver(
                    self._network.context, self._generation, self.rank, on_arrival
                )
            return self._receiver.receive()

    def abort(self) -> None:
        """Ends this worker's waits. Any thread may call it."""
        with self._aborting:
            self._is_aborted = True
            self._wake.set()
            context, self._context = self._context, None  # Once only: it may serve a later group.
            if context:
                context.abort()
            if self.on_devices:
                self.on_devices.abort()
            if self._host:
                self._host.abort()

    def close(self) -> None:
        """Closes the connections, after giving queued messages a moment to arrive."""
        for sender in self._senders.values():
            sender.close(0 if self._is_aborted else _LAST_MESSAGE_S)
        with self._aborting:
            self._context = None
            if self._host:
                self._host.close()

    def _check(self) -> None:
        if self.is_broken or self._is_aborted:
            raise ConnectionAbortedError("the group was given up")

    @contextlib.contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        try:
            self._check()
            yield
        except (OSError, tf.errors.OpError) as error:
            self.is_broken = True
            if self._host:  # The other workers of this host may be waiting for this one.
                self._host.abort()
            raise lost(getattr(error, "message", error)) from None


def lost(why: object) -> Exception:
    """The error for a lost worker. The supervisor knows by its wording that another task is to blame."""
    error: Exception = tf.errors.UnavailableError(None, None, f"Collective ops is aborted by: {why}")
    return error
