"""Where the job's files are on each host: on a shared disk, or in a copy that we send and take back."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from launcher import protocol
from launcher.errors import InputError
from launcher.run_folder import RunFolder
from launcher.spec.address import LOCALHOST
from launcher.staging import selection, transfer
from launcher.text import plural


class Workdir(NamedTuple):
    script: str
    cwd: str
    run_dir: str
    staged: bool = False


class Staging:
    def __init__(
        self,
        script: str,
        folder: RunFolder,
        send: Callable[[str, bytes], None],
        say: Callable[[str], None],
        notice: Callable[[str], None],
    ) -> None:
        self.run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self._folder, self._send, self._say, self._notice = folder, send, say, notice
        self._here = Workdir(script, os.getcwd(), os.path.abspath(folder.path))
        self._script = Path(os.path.abspath(script))
        self._run_marker = os.path.abspath(folder.path / "spec.yaml")
        self._stages: dict[str, str] = {}  # by host, while they hold what has not come back
        self._write_errors: dict[str, OSError] = {}

    def fingerprints(self, host: str) -> dict[str, str]:
        paths = () if host == LOCALHOST else (str(self._script), self._here.cwd, self._run_marker)
        return {path: transfer.fingerprint(path) for path in paths}

    def prepare(self, host: str, reserved: protocol.Reserved, runs_script: bool, cwd: str | None) -> Workdir:
        """`cwd` is the spec's `workdir`."""
        workdir = self._here if host == LOCALHOST else self._place(host, reserved, runs_script, cwd)
        if workdir.staged:
            self._stages[host] = reserved.stage
        return workdir

    def receive(self, host: str, message: protocol.File | protocol.Finish) -> None:
        if isinstance(message, protocol.File):
            self._keep(host, message)
        elif host not in self._write_errors:
            self._stages.pop(host, None)  # If the host keeps its files, it has said so.
            if message.with_files:
                self._send(host, protocol.encode(protocol.Discard()))

    def tell_what_stays(self) -> None:
        for host, stage in self._stages.items():
            why = self._write_errors.get(host, "the host was away at the end")
            self._notice(f"any files that the job wrote on {host} stay in {host}:{stage}: {why}")

    def _keep(self, host: str, piece: protocol.File) -> None:
        folder = self._folder.files_from(host)
        try:
            if not folder.exists():
                self._say(f"the files that the job wrote on {host} are in {folder}")
            transfer.write_piece(folder, piece)
        except OSError as error:
            self._write_errors.setdefault(host, error)

    def _place(
        self, host: str, reserved: protocol.Reserved, runs_script: bool, wanted: str | None
    ) -> Workdir:
        shared, stage = reserved.shared, Path(reserved.stage)
        script, cwd, run_dir, _ = self._here
        if not runs_script:
            return Workdir("", wanted or (cwd if cwd in shared else "~"), run_dir)
        if self._run_marker not in shared:
            run_dir = str(stage / "run")
        if str(self._script) in shared:
            if wanted or cwd not in shared:
                script, cwd = str(self._script), wanted or str(self._script.parent)
            return Workdir(script, cwd, run_dir, staged=self._run_marker not in shared)
        if not reserved.has_copy:
            self._say(f"sending {self._script.parent} to {host}: {self._copy[1]}")
            for piece in self._copy[0]:
                self._send(host, piece)
            reserved.has_copy = True
        # The copy keeps its place below or above the working directory, so relative paths still work.
        own_cwd = Path(cwd) if Path(cwd).is_relative_to(self._root) else self._root
        copied_cwd = stage / "job" / own_cwd.relative_to(self._root)
        if wanted or os.path.isabs(script) or own_cwd != Path(cwd):
            script = str(stage / "job" / self._script.relative_to(self._root))
        return Workdir(script, wanted or str(copied_cwd), run_dir, staged=True)

    @property
    def _root(self) -> Path:
        return Path(self._here.cwd) if self._script.is_relative_to(self._here.cwd) else self._script.parent

    @functools.cached_property
    def _copy(self) -> tuple[list[bytes], str]:
        """Encoded once for all hosts."""
        try:
            paths = selection.files(self._script)
            names = {path: str("job" / path.relative_to(self._root)) for path in paths}
            pieces = [piece for path in paths for piece in transfer.pieces(path, names[path])]
        except OSError as error:
            raise InputError(
                f"cannot send {error.filename}: {error.strerror}. List it in .gitignore."
            ) from None
        return list(map(protocol.encode, pieces)), plural(len(paths), "file")
