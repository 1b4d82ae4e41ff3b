"""Where a run's events, notices and logs go: the run folder, the ledger and the terminal."""

from launcher import protocol
from launcher.events import Event, Notice, Training
from launcher.run_folder import LOG_LIMIT, Appender, RunFolder
from launcher.supervisor.console import Console
from launcher.timing.ledger import Ledger


class Journal:
    def __init__(self, folder: RunFolder, console: Console) -> None:
        self.folder, self.console = folder, console
        self.ledger = Ledger()
        self._event_log = Appender(folder.event_log, console.warn)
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
        if isinstance(event, Notice):
            self._warned.add(event.text)
            self.console.warn(event.text)
        elif isinstance(event, Training):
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

    def log(self, task: str) -> Appender:
        if task not in self._logs:
            self._logs[task] = Appender(self.folder.log(task), self.console.warn, LOG_LIMIT)
        return self._logs[task]
