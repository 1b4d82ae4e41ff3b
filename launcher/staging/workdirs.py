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
from launcher.staging import transfer
from launcher.staging.copy import Copy
from launcher.staging.source import Source

_GONE = "any files that the job wrote on {} were lost with it; a shared disk or a volume would keep them"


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
        has_lasting_hosts: bool,
    ) -> None:
        self._has_lasting_hosts = has_lasting_hosts
        self._folder, self._send, self._say, self._notice = folder, send, say, notice
        self._here = Workdir(script, os.getcwd(), os.path.abspath(folder.path))
        self._source = Source(kind, script)
        self._run_marker = os.path.abspath(folder.file("spec.yaml"))
        self._stages: dict[str, str] = {}  # by host, while they hold what has not come back
        self._copied_to: dict[str, Path] = {}  # the stage, by host
        self._lent: dict[str, set[Path]] = {}  # output of earlier attempts that has not come back yet
        self._write_errors: dict[str, OSError] = {}

    def fingerprints(self, host: str) -> dict[str, str]:
        paths = () if host == LOCALHOST else (self._source.marker, self._here.cwd, self._run_marker)
        return {path: transfer.fingerprint(path) for path in paths}

    def prepare(self, host: str, reserved: protocol.Reserved, runs_script: bool, cwd: str | None) -> Workdir:
        """`cwd` is the spec's `workdir`."""
        workdir = self._here if host == LOCALHOST else self._place(host, reserved, runs_script, cwd)
        if workdir.staged:
            if host in self._stages and not reserved.has_copy:
                self._notice(_GONE.format(host))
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
                    with contextlib.suppress(OSError):
                        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
                self._send(host, protocol.encode(protocol.Discard()))

    def tell_what_stays(self) -> None:
        for host, stage in self._stages.items():
            why = self._write_errors.get(host, "the host was away at the end")
            if self._has_lasting_hosts:
                self._notice(f"any files that the job wrote on {host} stay in {host}:{stage}: {why}")
            else:
                self._notice(f"{_GONE.format(host)} ({why})")

    def left_out(self, host: str, error: str) -> str | None:
        return self._copy.left_out(error, self._copied_to[host]) if host in self._copied_to else None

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
        self._lent[host] = set(transfer.entries(folder))
        for path in sorted(self._lent[host]):
            for piece in _encoded(transfer.pieces(path, path.relative_to(folder), is_output=True)):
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
        # A file of an image may look the same as ours, but what is written beside it would be lost.
        if source.marker in shared and (self._has_lasting_hosts or self._run_marker in shared):
            if wanted or cwd not in shared:
                script, cwd = str(source.file or script), wanted or str(source.folder)
            return Workdir(
                script, cwd, run_dir, self._run_marker not in shared, str(source.module_root or "")
            )
        if not (reserved.has_copy and host in self._copied_to):
            if self._has_lasting_hosts or not self._copied_to:
                where = host if self._has_lasting_hosts else "each script"
                self._say(f"sending {self._copy.folder} to {where}: {self._copy}")
            for piece in self._pieces:
                self._send(host, piece)
            self._copied_to[host] = stage

        def copied(path: Path) -> str:
            return str(stage / self._copy.name_of(path))

        own_cwd = source.cwd if source.cwd.is_relative_to(source.root) else source.root
        if source.file and (wanted or os.path.isabs(script) or own_cwd != source.cwd):
            script = copied(source.file)
        module_root = copied(source.module_root) if source.module_root else ""
        return Workdir(script, wanted or copied(own_cwd), run_dir, True, module_root)

    @functools.cached_property
    def _copy(self) -> Copy:
        with _reading():
            return Copy(self._source)

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        """Encoded once for all hosts."""
        return _encoded(self._copy.pieces())


def _encoded(pieces: Iterator[protocol.File]) -> list[bytes]:
    with _reading():
        return list(map(protocol.encode, pieces))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot send {error.filename}: {error.strerror}. List it in .gitignore.") from None
