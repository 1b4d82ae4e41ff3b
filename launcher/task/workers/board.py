"""Short notes that the supervisor keeps for all tasks. Unlike a collective, they need nobody else to call."""

import threading

from launcher.protocol import Post
from launcher.task.channel import Channel


class Board:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._answers: dict[str, str | None] = {}
        self._changed = threading.Condition()
        channel.handlers[Post] = self._take

    def offer(self, key: str, value: str) -> str | None:
        """The first value that any task offers stands, and is returned."""
        return self._ask(Post(key, value), None)

    def wait(self, key: str, timeout: float | None = None) -> str | None:
        return self._ask(Post(key), timeout)

    def _ask(self, post: Post, timeout: float | None) -> str | None:
        self._channel.send(post)
        if not self._channel.connected:
            return None
        with self._changed:
            self._changed.wait_for(lambda: post.key in self._answers, timeout)
            return self._answers.pop(post.key, None)

    def _take(self, post: Post) -> None:
        with self._changed:
            self._answers[post.key] = post.value
            self._changed.notify_all()
