"""The transfers to hosts. Each has a thread, so the supervisor's loop goes on meanwhile."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from launcher.errors import InputError, LaunchError
from launcher.records.events import Message
from launcher.records.protocol import Received
from launcher.staging import progress
from launcher.staging.listing import Item
from launcher.staging.transfer import Failed, Progress, Sender, ToSender

_AT_ONCE = 8  # They share this machine's link, and each holds a few megabytes.
Send = Callable[[Message], None]


@dataclass
class _Upload:
    sender: Sender
    send: Send
    on_arrival: Callable[[], None]
    began: float = field(default_factory=time.monotonic)
    held: list[Message] = field(default_factory=list)
    error: LaunchError | None = None


class Uploads:
    def __init__(self, line_to: Callable[[str], Send], say: Callable[[str], None]) -> None:
        self._line_to, self._say = line_to, say
        self._under_way: dict[str, _Upload] = {}
        self._numbers, self._turns = itertools.count(1), threading.Semaphore(_AT_ONCE)
        self._meter = progress.Meter("sending to", say)
        self._signs = 0

    def __contains__(self, host: str) -> bool:
        return host in self._under_way

    def begin(
        self,
        host: str,
        items: Callable[[], Iterator[Item]],
        on_counted: Callable[[Progress], None],
        on_arrival: Callable[[], None],
    ) -> None:
        send = self._line_to(host)
        upload = self._under_way[host] = _Upload(Sender(next(self._numbers), send), send, on_arrival)

        def run() -> None:
            try:
                with self._turns:
                    upload.sender.run(items, lambda: on_counted(upload.sender.progress))
            except OSError as error:
                upload.error = unreadable(error)
            except Failed as error:
                cure = ". Free some, or set XDG_CACHE_HOME on that host" * ("No space left" in str(error))
                upload.error = LaunchError(f"cannot send the job's files to {host}: {error}{cure}")

        threading.Thread(target=run, daemon=True).start()

    def send_after(self, host: str, message: Message) -> None:
        """Sends the message once the host has its files."""
        (self._under_way[host].held.append if host in self else self._line_to(host))(message)

    def hear(self, host: str, answer: ToSender) -> None:
        if not (upload := self._under_way.get(host)) or answer.number != upload.sender.number:
            return
        upload.sender.hear(answer)
        if isinstance(answer, Received) and not answer.problem:
            del self._under_way[host]
            if summary := progress.summary(upload.sender.progress, time.monotonic() - upload.began):
                self._say(f"{host} has the job's files: sent {summary}")
            upload.on_arrival()
            for message in upload.held:
                upload.send(message)

    def call_off(self, host: str | None = None) -> None:
        """Cancels one host's upload, or all. What a host already has is not sent again."""
        for name in [each for each in self._under_way if host in (None, each)]:
            self._under_way.pop(name).sender.call_off()

    def have_advanced(self) -> bool:
        """Whether any upload has advanced since the last call. Raises LaunchError if one has failed."""
        for host, upload in self._under_way.items():
            if upload.error:
                self.call_off(host)
                raise upload.error
        before = self._signs
        self._signs = sum(each.sender.progress.signs for each in self._under_way.values())
        return self._signs != before

    def status(self, is_live: bool) -> str:
        return self._meter.line(
            {host: each.sender.progress for host, each in self._under_way.items()}, is_live
        )


def unreadable(error: OSError) -> InputError:
    return InputError(
        f"cannot send {error.filename}: {error.strerror}. List it in .gitignore, and keep it out of `send`."
    )
