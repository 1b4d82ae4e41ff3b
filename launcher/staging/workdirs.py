"""Where the job's files are on each host: on a shared disk, or in a copy that we send and take back."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher import protocol
from launcher.errors import InputError
from launcher.events import ProgramKind
from launcher.run_folder import RunFolder
from launcher.spec.address import LOCALHOST
from launcher.staging import selection, transfer
from launcher.staging.source import Source
from launcher.text import plural


class Workdir(NamedTuple):
    script: str
    cwd: str
    run_dir: str
    staged: bool = False
    module_root: str = ""


class Staging:
    def __init__(
        self,
        kind: ProgramKind,
        script: str,
        folder: RunFolder,
        send: Callable[[str, bytes], None],
        say: Callable[[str], None],
        notice: Callable[[str], None],
    ) -> None:
        self._folder, self._send, self._say, self._notice = folder, send, say, notice
        self._here = Workdir(script, os.getcwd(), os.path.abspath(folder.path))
        self._source = Source(kind, script)
        self._run_marker = os.path.abspath(folder.file("spec.yaml"))
        self._stages: dict[str, str] = {}  # by host, while they hold what has not come back
        self._has_copy: set[str] = set()
        self._lent: dict[str, set[Path]] = {}  # output of earlier attempts that has not come back yet
        self._write_errors: dict[str, OSError] = {}

    def fingerprints(self, host: str) -> dict[str, str]:
        paths = () if host == LOCALHOST else (self._source.marker, self._here.cwd, self._run_marker)
        return {path: transfer.fingerprint(path) for path in paths}

    def prepare(self, host: str, reserved: protocol.Reserved, runs_script: bool, cwd: str | None) -> Workdir:
        """`cwd` is the spec's `workdir`."""
        workdir = self._here if host == LOCALHOST else self._place(host, reserved, runs_script, cwd)
        if workdir.staged:
            self._stages[host] = reserved.stage
            if not reserved.has_copy:
                self._lend_earlier_output(host)
            reserved.has_copy = True
        return workdir

    def receive(self, host: str, message: protocol.File | protocol.Finish) -> None:
        if isinstance(message, protocol.File):
            self._keep(host, message)
        elif host not in self._write_errors:
            self._stages.pop(host, None)  # If the host keeps its files, it has said so.
            if message.with_files:
                for path in self._lent.pop(host, ()):  # The job has deleted it, as it does old checkpoints.
                    path.unlink(missing_ok=True)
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
            self._lent.get(host, set()).discard(folder / os.fsdecode(piece.name))
            transfer.write_piece(folder, piece)
        except OSError as error:
            self._write_errors.setdefault(host, error)

    def _lend_earlier_output(self, host: str) -> None:
        folder = self._folder.files_from(host)
        self._lent[host] = {path for path in folder.rglob("*") if path.is_file()}
        for path in sorted(self._lent[host]):
            for piece in _encoded(path, path.relative_to(folder), is_output=True):
                self._send(host, piece)

    def _place(
        self, host: str, reserved: protocol.Reserved, runs_script: bool, wanted: str | None
    ) -> Workdir:
        source, shared, stage = self._source, reserved.shared, Path(reserved.stage)
        script, cwd, run_dir = self._here[:3]
        if not runs_script:
            return Workdir("", wanted or (cwd if cwd in shared else "~"), run_dir)
        if self._run_marker not in shared:
            run_dir = str(stage / "run")
        if source.marker in shared:
            if wanted or cwd not in shared:
                script, cwd = str(source.file or script), wanted or str(source.folder)
            return Workdir(
                script, cwd, run_dir, self._run_marker not in shared, str(source.module_root or "")
            )
        if not (reserved.has_copy and host in self._has_copy):
            self._say(f"sending {source.folder} to {host}: {self._copy[1]}")
            for piece in self._copy[0]:
                self._send(host, piece)
            self._has_copy.add(host)

        def copied(path: Path) -> str:
            return str(stage / "job" / path.relative_to(source.root))

        own_cwd = source.cwd if source.cwd.is_relative_to(source.root) else source.root
        if source.file and (wanted or os.path.isabs(script) or own_cwd != source.cwd):
            script = copied(source.file)
        module_root = copied(source.module_root) if source.module_root else ""
        return Workdir(script, wanted or copied(own_cwd), run_dir, True, module_root)

    @functools.cached_property
    def _copy(self) -> tuple[list[bytes], str]:
        """Encoded once for all hosts."""
        source = self._source
        with _reading():
            paths = selection.files(source.folder, source.needed)
        pieces = [each for path in paths for each in _encoded(path, "job" / path.relative_to(source.root))]
        return pieces, plural(len(paths), "file")


def _encoded(path: Path, name: Path, is_output: bool = False) -> list[bytes]:
    with _reading():
        return list(map(protocol.encode, transfer.pieces(path, str(name), is_output)))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot send {error.filename}: {error.strerror}. List it in .gitignore.") from None
