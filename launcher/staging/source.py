"""The job's own folder, and how to name the job in a copy of it."""

import functools
import glob
import os
from collections.abc import Sequence
from pathlib import Path

from launcher import program
from launcher.errors import InputError
from launcher.program import ProgramKind
from launcher.staging import selection


class Source:
    """The job's files. Their folder is the script's, or for a module or command the working directory."""

    def __init__(self, kind: ProgramKind, name: str, send: Sequence[str] = ()) -> None:
        """Raises InputError if `send`, which is the spec's, names what cannot be sent."""
        self.folder = self.cwd = Path.cwd()
        self.file: Path | None = None  # what `name` is a path to
        self.module_root: Path | None = None
        self.needed: list[Path] = []
        path = Path(os.path.abspath(name))
        if (kind == "script" and name) or (kind == "command" and "/" in name and self._is_own(path)):
            self.file, self.folder, self.needed = path, path.parent if kind == "script" else self.cwd, [path]
        elif kind == "module" and (files := program.main_files(name, [str(self.cwd)])):
            self.needed, root = list(filter(self._is_own, files)), program.root_of(name, files)
            self.module_root = root if self.needed and root.is_relative_to(self.cwd) else None
        found = {path for each in send for path in self._find(each)}
        self.named = sorted(path for path in found if found.isdisjoint(path.parents))

    @functools.cached_property
    def project(self) -> Path:
        """The enclosing git repository, or else the job's folder. A dotfiles repository is ignored."""
        repository = selection.repository_of(self.folder)
        return repository if repository and not Path.home().is_relative_to(repository) else self.folder

    @functools.cached_property
    def root(self) -> Path:
        """The copy's top folder. It keeps its place beside the working directory, so relative paths work."""
        if self.named:
            return Path(os.path.commonpath([self.cwd, self.project, *self.named]))
        return self.cwd if self.project.is_relative_to(self.cwd) else self.project

    @property
    def code_folders(self) -> set[Path]:
        """The folders that a host must share to have the code, including a linked script's real one."""
        return {self.folder, *(path.resolve().parent for path in self.needed[-1:])}

    def _find(self, text: str) -> list[Path]:
        written = os.path.expanduser(text)
        matches = [written] if os.path.lexists(written) else glob.glob(written)
        paths = [Path(os.path.abspath(each)) for each in matches]
        if not paths or not all(path.is_file() or path.is_dir() for path in paths):
            beside = os.path.relpath(self.folder / written)
            cure = f"Write {beside}" if not paths and os.path.exists(beside) else "Check the path"
            raise InputError(
                f"`send` names {text}, which is no file or folder. {cure}: it starts at the working "
                f"directory, {self.cwd}."
            )
        is_outside = not all(
            path.is_relative_to(self.cwd) or path.is_relative_to(self.project) for path in paths
        )
        if os.path.isabs(written) and is_outside:
            raise InputError(
                f"`send` names {text}, and a host's copy cannot be at that path. Link it here with `ln -s`, "
                "and have both `send` and the job use the link."
            )
        return paths

    def _is_own(self, path: Path) -> bool:
        is_installed = any((each / "pyvenv.cfg").exists() for each in path.parents)
        return path.is_relative_to(self.cwd) and path.is_file() and not is_installed
