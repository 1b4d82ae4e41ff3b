"""Where the job's files are on each host: on a shared disk, or in a copy that we send."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from launcher import files, protocol
from launcher.errors import InputError
from launcher.spec.address import LOCALHOST
from launcher.supervisor import job_folder
from launcher.supervisor.context import Context
from launcher.supervisor.links import Link
from launcher.text import plural


class Workplace(NamedTuple):
    script: str
    cwd: str
    run_dir: str
    staged: bool = False


class Workplaces:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._here = Workplace(context.request.script, os.getcwd(), os.path.abspath(context.folder.path))
        self._script = Path(os.path.abspath(self._here.script))
        self._run_marker = os.path.abspath(context.folder.path / "spec.yaml")
        # Taken once, before spec.yaml is written again.
        self.landmarks = {
            path: files.fingerprint(path) for path in (str(self._script), self._here.cwd, self._run_marker)
        }

    def prepare(self, link: Link, runs_script: bool) -> Workplace:
        assert link.reserved
        if link.machine == LOCALHOST:
            return self._here
        seen, stage = link.reserved.landmarks, Path(link.reserved.stage)
        workdir = self._context.spec.host(link.machine).workdir
        script, cwd, run_dir, _ = self._here
        if not runs_script:
            return Workplace("", workdir or (cwd if cwd in seen else "~"), run_dir)
        if self._run_marker not in seen:
            run_dir = str(stage / "run")
        if str(self._script) in seen:
            if workdir or cwd not in seen:
                script, cwd = str(self._script), workdir or str(self._script.parent)
            return Workplace(script, cwd, run_dir, staged=self._run_marker not in seen)
        if not link.reserved.has_copy:
            self._context.console.say(f"sending {self._script.parent} to {link.machine}: {self._copy[1]}")
            for piece in self._copy[0]:
                link.send_encoded(piece)
        # The copy keeps its place below or above the working directory, so relative paths still work.
        own_cwd = Path(cwd) if Path(cwd).is_relative_to(self._root) else self._root
        copied_cwd = stage / "job" / own_cwd.relative_to(self._root)
        if workdir or os.path.isabs(script) or own_cwd != Path(cwd):
            script = str(stage / "job" / self._script.relative_to(self._root))
        return Workplace(script, workdir or str(copied_cwd), run_dir, staged=True)

    @property
    def _root(self) -> Path:
        return Path(self._here.cwd) if self._script.is_relative_to(self._here.cwd) else self._script.parent

    @functools.cached_property
    def _copy(self) -> tuple[list[bytes], str]:
        """Encoded once for all hosts."""
        try:
            paths = job_folder.files(self._script)
            names = {path: str("job" / path.relative_to(self._root)) for path in paths}
            encoded = [protocol.encode(piece) for path in paths for piece in files.pieces(path, names[path])]
        except OSError as error:
            raise InputError(
                f"cannot send {error.filename}: {error.strerror}. List it in .gitignore."
            ) from None
        return encoded, plural(len(paths), "file")
