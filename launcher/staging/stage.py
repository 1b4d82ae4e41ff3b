"""Where a host that does not share our disk keeps its copy of the job and its run folder."""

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

    @property
    def is_filled(self) -> bool:
        return self._sealed.exists()

    def receive(self, file: File) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        write_piece(self.path, file)

    def seal(self) -> None:
        """What is written from here on is the job's output."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not self.is_filled:
            self._sealed.touch()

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
        sealed_ns = self._sealed.stat().st_ctime_ns
        files = (path for path in self.path.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return [path for path in files if path.stat().st_ctime_ns > sealed_ns]
