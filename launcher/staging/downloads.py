"""The transfers from hosts, and the record of the stages that still hold a run's files."""

import contextlib
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from launcher import codec
from launcher.records.protocol import Finish, Transfer
from launcher.run_folder import RunFolder
from launcher.staging import progress
from launcher.staging.returning import HostFiles
from launcher.staging.transfer import Receiver, ToReceiver
from launcher.staging.uploads import Send

GONE = "any files that the job wrote on {} were lost with it; a shared disk or a volume would keep them"


class _Download:
    """One host's transfer. It writes on its own thread, so a slow disk cannot hold up the supervisor."""

    def __init__(self, files: HostFiles, send: Send) -> None:
        self.receiver, self.thread = Receiver(files, send), ThreadPoolExecutor(1)
        self.began = time.monotonic()


class Downloads:
    def __init__(self, folder: RunFolder, say: Callable[[str], None], is_lasting: bool) -> None:
        """`is_lasting` says whether the hosts keep their files after the run."""
        self._folder, self._say, self._is_lasting = folder, say, is_lasting
        self.stages: dict[str, str] = {}  # by host, while they may hold what has not come back
        self.problems: dict[str, str] = {}  # by host, why its files stay there
        self._files: dict[str, HostFiles] = {}
        self._under_way: dict[str, _Download] = {}
        self._meter = progress.Meter("fetching from", say)
        with contextlib.suppress(OSError, ValueError):
            self.stages = codec.Decoder[dict[str, str]](dict[str, str]).decode(folder.stages.read_bytes())

    @property
    def broken(self) -> list[str]:
        """The hosts that began to send, and neither ended nor failed."""
        return [host for host, each in self._under_way.items() if not each.receiver.problem]

    def files_of(self, host: str) -> HostFiles:
        if host not in self._files:
            self._files[host] = HostFiles(self._folder, host)
        return self._files[host]

    def expect(self, host: str, stage: str) -> None:
        self.stages[host] = stage
        self._record()

    def moved(self, host: str) -> int:
        """The bytes that the host's latest transfer has moved so far."""
        return self._under_way[host].receiver.progress.moved if host in self._under_way else 0

    def hear(self, host: str, message: ToReceiver | Finish, reply: Send) -> None:
        if isinstance(message, Transfer):
            self._end(host)
            self._under_way[host] = _Download(self.files_of(host), reply)
        if not isinstance(message, Finish):
            if download := self._under_way.get(host):
                download.thread.submit(download.receiver.take, message)
            return
        self._end(host)
        if message.problem:
            self.problems[host] = message.problem
        elif self.stages.pop(host, None):
            self._record()

    def status(self, is_live: bool) -> str:
        return self._meter.line(
            {host: each.receiver.progress for host, each in self._under_way.items()}, is_live
        )

    def close(self) -> list[str]:
        """Returns what to say of the files that have not come back."""
        for host in list(self._under_way):
            self.problems.setdefault(
                host, self._under_way[host].receiver.problem or "the transfer was cut short"
            )
            if self._end(host):  # All files arrived, and only the host's Finish was lost.
                self.stages.pop(host, None)
                self._record()
        said = []
        for host, stage in self.stages.items():
            why = self.problems.get(host, "the host was away at the end")
            stay = f"any files that the job wrote on {host} stay in {host}:{stage}: {why.rstrip('.')}"
            cure = f"To bring them back: launch fetch {shlex.quote(str(self._folder.path))}"
            said.append(f"{stay}. {cure}" if self._is_lasting else f"{GONE.format(host)} ({why})")
        for host, files in self._files.items():
            if kept := files.give_up(self._is_lasting):
                said.append(f"only some files came back from {host}. They replace none, and are in {kept}")
        return said

    def _end(self, host: str) -> bool:
        """Ends a host's transfer, and returns whether all its files are here."""
        if not (download := self._under_way.pop(host, None)):
            return False
        download.thread.shutdown()
        receiver, files = download.receiver, self.files_of(host)
        if receiver.is_complete and files.has_changed:
            summary = progress.summary(receiver.progress, time.monotonic() - download.began)
            self._say(
                f"the files that the job wrote on {host} are in {files.folder}{summary and f' ({summary})'}"
            )
        return receiver.is_complete

    def _record(self) -> None:
        if self._is_lasting:
            with contextlib.suppress(OSError):  # The event log reports a full disk.
                self._folder.write_stages(codec.encode(self.stages) if self.stages else None)
