"""What all the attempts of a run share."""

import os
import queue
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher import backends, protocol
from launcher.events import Event, Message, Notice, TraceMode, Training
from launcher.run_folder import LOG_LIMIT, Appender, RunFolder
from launcher.spec import Spec
from launcher.supervisor.console import Console
from launcher.supervisor.links import Inbox
from launcher.supervisor.relays import StdinRelay
from launcher.timing.ledger import Ledger

# `timeout` and `make` may deliver one signal twice, which is no second Ctrl-C.
_ECHO_S = 0.1


@dataclass(frozen=True)
class Request:
    spec: Spec
    script: str = ""  # none for a cluster that lives inside another program
    arguments: Sequence[str] = ()
    out: Path | None = None
    trace: TraceMode = "sample"
    quiet: bool = False
    verbose: bool = False


class Context:
    def __init__(self, request: Request) -> None:
        self.request, self.spec = request, request.spec
        self.began = time.time()
        self.run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self.seed = int.from_bytes(os.urandom(3))  # One for all attempts, so that they split data alike.
        self.folder = RunFolder.create(request.out, Path(request.script).stem or "cluster")
        self.console = Console(request.quiet, request.verbose)
        self.backend = backends.for_spec(request.spec)
        self.inbox: Inbox = queue.SimpleQueue()
        self.ledger = Ledger()
        self.stdin = StdinRelay()
        self.signal: int | None = None
        self.hurry = self.is_reporting = False
        self.dismissed = False  # the program that holds the cluster is done with it
        self._signalled, self._last_signalled = float("inf"), float("-inf")
        self._event_log = Appender(self.folder.event_log, self.console.warn)
        self._warned: set[str] = set()
        self._logs: dict[str, Appender] = {}

    def record(self, event: Event) -> None:
        try:
            self.ledger.add(event)
        except Exception as error:  # A task's records may make no sense, and timing never ends a job.
            if not event.task:
                raise
            self.notice(f"some timing data from {event.task} was lost: {error!r}")
            return
        self._event_log.write(protocol.encode(event))
        if isinstance(event, Training):
            self.warn_once(*self.ledger.training.warnings())

    def warn_once(self, *texts: str) -> None:
        for text in texts:
            if text not in self._warned:
                self._warned.add(text)
                self.console.warn(text)

    def notice(self, text: str) -> None:
        """Once, however many tasks have the same thing to say."""
        if text not in self._warned:
            self.record(Notice(text))
            self.warn_once(text)

    def log(self, task: str) -> Appender:
        if task not in self._logs:
            self._logs[task] = Appender(self.folder.log(task), self.console.warn, LOG_LIMIT)
        return self._logs[task]

    def on_signal(self, number: int, _frame: object = None) -> None:
        now = time.monotonic()
        # A lost terminal sends SIGHUP twice, and Slurm's time limit SIGTERM, with nobody in a hurry.
        is_insistent = number == signal.SIGINT or (number == signal.SIGTERM and self.spec.backend != "slurm")
        if self.is_reporting and is_insistent and now - self._last_signalled > _ECHO_S:
            raise KeyboardInterrupt
        self._last_signalled = now
        self.hurry |= is_insistent and now - self._signalled > _ECHO_S
        self._signalled = min(now, self._signalled)
        self.signal = self.signal or number
        self.wake()

    def pass_on(self, number: int, _frame: object = None) -> None:
        self.inbox.put((None, protocol.Signal(number)))

    def wake(self) -> None:
        self.inbox.put((None, Message()))
