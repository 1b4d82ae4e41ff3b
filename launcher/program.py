"""What a task runs: a script, a module as under `python -m`, or any command."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

ProgramKind = Literal["script", "module", "command"]


class Home(NamedTuple):
    """Where the user's own code is. Both paths end in a slash, unless `own` is a file."""

    folder: str  # File names are shown relative to this.
    own: str  # the user's script or package, even if it is installed among the libraries


def search_path(cwd: str, env: dict[str, str]) -> list[str]:
    """What `python -m` would look in before the installed packages."""
    return [cwd, *(os.path.join(cwd, each) for each in env.get("PYTHONPATH", "").split(os.pathsep) if each)]


def files_of(module: str, first: Sequence[str], installed_too: bool = True) -> list[Path] | None:
    """The files that an import would run, outermost first, or None if there is no such module. Runs none."""
    top, *rest = module.split(".")
    if not all(part and "/" not in part for part in (top, *rest)):
        return None
    spec = importlib.machinery.PathFinder.find_spec(top, list(first))
    if installed_too and not (spec and spec.origin) and top not in ("__main__", *sys.builtin_module_names):
        spec = importlib.util.find_spec(top) or spec  # A plain folder gives way to an installed package.
    files = []
    while spec:
        files += [Path(spec.origin)] if spec.origin else []
        if not rest:
            return files
        folders = list(spec.submodule_search_locations or ())
        spec = importlib.machinery.PathFinder.find_spec(rest.pop(0), folders) if folders else None
    return None


def main_files(module: str, first: Sequence[str]) -> list[Path] | None:
    """As `files_of`, for `python -m`, which runs a package's `__main__`."""
    files = files_of(module, first)
    is_package = files is not None and not (files and files[-1].name != "__init__.py")
    return files_of(f"{module}.__main__", first) if is_package else files


def root_of(module: str, files: Sequence[Path]) -> Path:
    """The folder in which `main_files` found its outermost package."""
    parts = module.split(".")
    return files[-1].parents[len(parts) - (files[-1].stem == parts[-1])]


def home(kind: ProgramKind, name: str, first: Sequence[str]) -> Home:
    """Locates the user's code. `first` is the search path, which begins with the working directory."""
    cwd = first[0]
    if kind != "module":
        path = os.path.normpath(os.path.join(cwd, name))
        return Home(f"{os.path.dirname(path)}/", path)
    if not (files := main_files(name, first)):
        return Home(f"{cwd}/", f"{cwd}/{name}")
    root = root_of(name, files)
    own = f"{root / name.partition('.')[0]}/" if files[-1].parent != root else str(files[-1])
    return Home(f"{cwd if root.is_relative_to(cwd) else root}/", own)


def module_name(script: Path) -> tuple[Path, str] | None:
    """For a file inside a package: the folder to run it from, and its name after `-m`."""
    parts, folder = [script.stem], script.parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        parts, folder = [folder.name, *parts], folder.parent
    return (folder, ".".join(parts).removesuffix(".__main__")) if parts[1:] else None
