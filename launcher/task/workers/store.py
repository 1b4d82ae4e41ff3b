"""A client of the supervisor's key-value store. Unlike a collective, a call needs no other task."""

import threading
from collections.abc import Callable

from launcher.records.protocol import KeyValue
from launcher.task.channel import Channel


class StoreClient:
    def __init__(self, send: Callable[[KeyValue], None], is_connected: Callable[[], bool]) -> None:
        """The caller must pass each of the supervisor's answers to `take`."""
        self._send, self._is_connected = send, is_connected
        self._answers: dict[str, str | None] = {}
        self._watchers: dict[str, Callable[[str | None], None]] = {}
        self._changed = threading.Condition()

    @classmethod
    def on(cls, channel: Channel) -> "StoreClient":
        channel.handlers[KeyValue] = (store := cls(channel.send, lambda: channel.connected)).take
        return store

    def offer(self, key: str, value: str) -> str | None:
        """Sets the key unless another task already has, and returns the value that it has now."""
        return self._ask(KeyValue(key, value), None)

    def wait(self, key: str, timeout: float | None = None) -> str | None:
        """The key's value, once it has one. None after the timeout, or if the supervisor has gone."""
        return self._ask(KeyValue(key), timeout)

    def watch(self, key: str, callback: Callable[[str | None], None]) -> None:
        """Calls back, on any thread, once the key has a value; with None if the supervisor has gone."""
        self._watchers[key] = callback
        self._send(KeyValue(key))
        if not self._is_connected():
            self.hang_up()

    def take(self, entry: KeyValue) -> None:
        if callback := self._watchers.pop(entry.key, None):
            callback(entry.value)
        with self._changed:
            self._answers[entry.key] = entry.value
            self._changed.notify_all()

    def hang_up(self) -> None:
        """Wakes everybody who waits. Call it when the supervisor has gone."""
        for key in list(self._watchers):
            self.take(KeyValue(key))
        with self._changed:
            self._changed.notify_all()

    def _ask(self, entry: KeyValue, timeout: float | None) -> str | None:
        self._send(entry)
        with self._changed:
            self._changed.wait_for(lambda: entry.key in self._answers or not self._is_connected(), timeout)
            return self._answers.pop(entry.key, None)
