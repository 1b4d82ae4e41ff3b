"""What the supervisor passes on for tasks: profiler windows, their notes to each other, and stdin."""

import contextlib
import os
import threading

from launcher.protocol import Input, Post, Window, WindowReady
from launcher.supervisor.roster import Member, Roster


class WindowRelay:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._window = Window(0, open=False)
        self._awaited: set[str] = set()

    @property
    def is_settled(self) -> bool:
        return not any(self._roster[name].is_alive for name in self._awaited)

    def ask(self, window: Window, lead_alone: bool = False) -> None:
        self._window = window
        others = self._roster.where(
            lambda member: member.is_alive and not (member.task.lead or member.frozen)
        )
        others = [] if lead_alone else others
        self._awaited = {member.task.name for member in others}
        for member in others:
            member.tell(Window(window.number, window.open))
        self._answer_if_settled()

    def answered(self, ready: WindowReady) -> None:
        if (ready.number, ready.open) == (self._window.number, self._window.open):
            self._awaited.discard(ready.task)
            self._answer_if_settled()

    def close(self) -> None:
        if self._window.open:
            self.ask(Window(self._window.number, open=False))

    def _answer_if_settled(self) -> None:
        if self.is_settled:
            for lead in self._roster.where(lambda member: member.task.lead):
                lead.tell(WindowReady(self._window.number, self._window.open))


class Board:
    """The first value that is offered for a key stands. Whoever asks for it earlier gets it then."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._waiting: dict[str, list[Member]] = {}

    def take(self, member: Member, post: Post) -> None:
        self._waiting.setdefault(post.key, []).append(member)
        if post.value is not None:
            self._values.setdefault(post.key, post.value)
        if post.key in self._values:
            for each in self._waiting.pop(post.key):
                each.tell(Post(post.key, self._values[post.key]))


class StdinRelay:
    """One for the whole run, since a read of stdin cannot be called off between attempts."""

    def __init__(self) -> None:
        self._lead: Member | None = None
        self._ended = False
        self._taken = threading.Event()
        self.taken = self._taken.set

    def connect(self, lead: Member) -> None:
        is_first, self._lead = self._lead is None, lead
        if is_first:
            threading.Thread(target=self._pump, daemon=True).start()
        elif self._ended:
            lead.tell(Input(b""))
        self.taken()

    def _pump(self) -> None:
        assert self._lead
        with contextlib.suppress(OSError):
            while self._taken.wait() and (data := os.read(0, 1 << 16)):
                self._taken.clear()
                self._lead.tell(Input(data))
        self._ended = True
        self._lead.tell(Input(b""))
