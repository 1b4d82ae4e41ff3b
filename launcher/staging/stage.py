"""Where a host that does not share our disk keeps its copy of the job and its run folder."""

import contextlib
import json
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

from launcher.events import Message, Notice
from launcher.protocol import File
from launcher.staging.transfer import MOST_BYTES, pieces, write_piece
from launcher.text import size


class Stage:
    """It lasts over a run's attempts, and is removed only when it holds nothing that would be lost."""

    def __init__(self, run_id: str) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        self.path = cache / "tf-launch" / f"{run_id}-{socket.gethostname()}"  # Homes may be shared.
        self._sealed = self.path / ".sealed"
        self._error: OSError | None = None
        self._sent: dict[str, int] = {}  # each file of the job's copy, and its ctime when we had written it
        with contextlib.suppress(OSError, ValueError):
            self._sent = json.loads(self._sealed.read_bytes())

    @property
    def is_filled(self) -> bool:
        return self._sealed.exists()

    def receive(self, file: File) -> None:
        """A resumed run sends its copy anew, which replaces nothing that the job wrote."""
        path = self.path / os.fsdecode(file.name)
        if file.is_output or not (self.is_filled and self._is_output(path)):
            try:
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                write_piece(self.path, file)
            except OSError as error:
                self._error = error
                raise
            self._sent[str(path)] = 0 if file.is_output else path.stat().st_ctime_ns

    def seal(self) -> None:
        """What is written from here on is the job's output."""
        if self._error:  # Or half a file would go back in place of the whole one.
            raise self._error
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._sealed.write_text(json.dumps(self._sent))

    def send_output(self, send: Callable[[Message], None]) -> bool:
        """False if it stays here."""
        output = self._output()
        if (total := sum(path.stat().st_size for path in output)) > MOST_BYTES:
            where = f"{socket.gethostname()}:{self.path}"
            send(Notice(f"the job's files stay in {where}: {size(total)} is over {size(MOST_BYTES)}"))
            return False
        for path in output:
            for piece in pieces(path, str(path.relative_to(self.path))):
                send(piece)
        return True

    def remove(self, unless_needed: bool = False) -> None:
        if not (unless_needed and self._output()):
            shutil.rmtree(self.path, ignore_errors=True)

    def _output(self) -> list[Path]:
        if not self.is_filled:
            return []
        return [path for path in self.path.rglob("*") if path != self._sealed and self._is_output(path)]

    def _is_output(self, path: Path) -> bool:
        is_kept = path.is_file() and "__pycache__" not in path.parts
        return is_kept and path.stat().st_ctime_ns != self._sent.get(str(path))
