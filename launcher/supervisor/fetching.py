"""Calling hosts for the files that a run has left on them, and calling again when a line breaks."""

import contextlib
import queue
import time
from collections.abc import Sequence
from dataclasses import dataclass

import launcher
from launcher.backends import Backend
from launcher.errors import LaunchError
from launcher.records import protocol
from launcher.records.events import Message
from launcher.staging.downloads import Downloads
from launcher.staging.transfer import ToReceiver
from launcher.supervisor import hosts, orders
from launcher.supervisor.console import Console
from launcher.supervisor.links import Inbox, Links

_TICK_S = 0.5
_CALL_AGAIN_S = 2
_SILENT_S = 10


@dataclass
class _Call:
    advanced: float  # when bytes last arrived
    due: float | None = 0  # when to call; None while the line is open
    moved: int = 0
    has_answered: bool = False


class Fetching:
    def __init__(self, backend: Backend, inbox: Inbox, downloads: Downloads, console: Console) -> None:
        self._backend, self._inbox, self._downloads, self._console = backend, inbox, downloads, console
        self._links = Links(backend, inbox)
        self._calls: dict[str, _Call] = {}

    def run(self, names: Sequence[str], were_sending: bool = False) -> None:
        """Runs until each host has sent its files or is given up, or until a signal."""
        self._calls = {name: _Call(time.monotonic() if were_sending else float("-inf")) for name in names}
        ticked = 0.0
        try:
            while self._calls:
                if time.monotonic() - ticked >= _TICK_S:
                    ticked = time.monotonic()
                    self._tick(ticked)
                with contextlib.suppress(queue.Empty):
                    link, message = self._inbox.get(timeout=_TICK_S)
                    if isinstance(message, orders.Interrupt):
                        self._downloads.problems |= dict.fromkeys(self._calls, "the transfer was interrupted")
                        return
                    if link and link.machine in self._calls and self._links.is_current(link):
                        self._take(link.machine, message)
        finally:
            self._links.close()

    def _tick(self, now: float) -> None:
        self._links.ping()
        silent_s = self._links.tick(is_patient=False).silent_s
        for host, call in list(self._calls.items()):
            if (moved := self._downloads.moved(host)) != call.moved:
                call.moved, call.advanced = moved, now
            patience_s = _SILENT_S if call.has_answered else self._backend.spec.start_timeout
            if call.due is None and silent_s[host] > patience_s:
                self._hang_up(host, self._backend.explain_silence(host, patience_s))
            elif call.due is not None and now >= call.due:
                call.due, call.has_answered = None, False
                try:
                    self._links.connect(host)
                except LaunchError as error:
                    self._hang_up(host, str(error), may_pass=False)
        self._console.status(self._downloads.status(self._console.is_live))

    def _take(self, host: str, message: Message) -> None:
        call = self._calls[host]
        match message:
            case protocol.Hello() if problem := hosts.mismatch(message, {"tf-launch": launcher.__version__}):
                self._hang_up(host, f"it {problem}", may_pass=False)
            case protocol.Hello():
                call.has_answered = True
                self._links.send(
                    host, protocol.Reserve({}, "", {}, stage=self._downloads.stages.get(host, ""))
                )
            case protocol.Reserved():
                if not (message.has_copy or call.moved):
                    self._console.warn(
                        f"{host} has no {message.stage}: the job wrote nothing, or it was removed"
                    )
                self._links.send(host, protocol.Finish())
            case protocol.Finish():
                self._downloads.hear(host, message, self._links.sender(host))
                del self._calls[host]
            case orders.Closed() if call.has_answered:
                self._hang_up(host, self._backend.explain_end(host, message.stderr))
            case orders.Closed():
                self._hang_up(host, self._backend.explain_failure(host, message.code, message.stderr))
            case _ if isinstance(message, ToReceiver):
                self._downloads.hear(host, message, self._links.sender(host))

    def _hang_up(self, host: str, why: str, may_pass: bool = True) -> None:
        call, now = self._calls[host], time.monotonic()
        self._links.disconnect(host)
        self._downloads.problems[host] = why
        if may_pass and now - call.advanced < _SILENT_S + self._backend.spec.freeze_timeout:
            call.due = now + _CALL_AGAIN_S
        else:
            del self._calls[host]
