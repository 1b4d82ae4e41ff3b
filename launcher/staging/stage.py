"""Where a host that does not share our disk keeps its copy of the job and its run folder."""

import contextlib
import json
import os
import shutil
import socket
import stat
from pathlib import Path

from launcher.events import Notice
from launcher.protocol import File, Outbox
from launcher.staging.transfer import MOST_BYTES, entries, pieces, write_piece
from launcher.text import size


class Stage:
    """It lasts over a run's attempts, and is removed only when it holds nothing that would be lost."""

    def __init__(self, run_id: str, is_lasting: bool = True) -> None:
        self._is_lasting = is_lasting
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        self.path = cache / "tf-launch" / f"{run_id}-{socket.gethostname()}"  # Homes may be shared.
        self._sealed = self.path / ".sealed"
        self._error: OSError | None = None
        self._sent: dict[str, str] = {}  # each file of the job's copy, and its stamp when we had written it
        with contextlib.suppress(OSError, ValueError):
            self._sent = json.loads(self._sealed.read_bytes())

    @property
    def is_filled(self) -> bool:
        return self._sealed.exists()

    def receive(self, file: File) -> None:
        """A resumed run sends its copy anew, which replaces nothing that the job wrote."""
        path = self.path / os.fsdecode(file.name)
        if file.is_output or not (self.is_filled and os.path.lexists(path) and self._is_output(path)):
            try:
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                write_piece(self.path, file)
            except OSError as error:
                self._error = error
                raise
            self._sent[str(path)] = "" if file.is_output else _stamp(path)

    def make_folder(self, path: Path) -> None:
        if path.is_relative_to(self.path):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, parents=True, exist_ok=True)
            self._sent[str(path)] = _stamp(path)

    def seal(self) -> None:
        """What is written from here on is the job's output."""
        if self._error:  # Or half a file would go back in place of the whole one.
            raise self._error
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._sealed.write_text(json.dumps(self._sent))

    def send_output(self, outbox: Outbox) -> bool:
        """False if it stays here."""
        output = self._output()
        if (total := sum(path.lstat().st_size for path in output)) > MOST_BYTES and self._is_lasting:
            where = f"{socket.gethostname()}:{self.path}"
            outbox.send(Notice(f"the job's files stay in {where}: {size(total)} is over {size(MOST_BYTES)}"))
            return False
        send = outbox.send if self._is_lasting else outbox.send_in_turn
        for path in output:
            for piece in pieces(path, path.relative_to(self.path)):
                send(piece)
        return True

    def remove(self, unless_needed: bool = False) -> None:
        if not (unless_needed and self._output()):
            shutil.rmtree(self.path, ignore_errors=True)

    def _output(self) -> list[Path]:
        if not self.is_filled:
            return []
        return [path for path in entries(self.path) if path != self._sealed and self._is_output(path)]

    def _is_output(self, path: Path) -> bool:
        return _stamp(path) != self._sent.get(str(path))


def _stamp(path: Path) -> str:
    """A disk's clock may tick once a second, but what we send keeps its older mtime."""
    status = path.lstat()
    is_folder = stat.S_ISDIR(status.st_mode)
    return "folder" if is_folder else f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
