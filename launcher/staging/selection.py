"""Which files of the job's folder go to a host that cannot see it.

The rules are those of .gitignore, but `git ls-files` would not do. It needs git and a repository, lists no
empty folders, and looks into neither linked folders nor nested repositories.
"""

import itertools
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from launcher.errors import InputError
from launcher.run_folder import RunFolder
from launcher.text import size

MOST_BYTES, MOST_FILES = 100_000_000, 20_000  # of what goes without being named in `send`
TOKEN_PREFIX = ".launch-shared-"  # of the short-lived files that test whether a disk is shared
Rules = list[tuple[Path, GitIgnoreSpec]]


def repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def files(folder: Path, needed: Sequence[Path], named: Collection[Path] = ()) -> list[Path]:
    """The absolute paths of the files and empty folders to send. Raises InputError past the limits.

    Those that are `needed` go even if they are ignored. Those that `send` has `named` go by another way.
    """
    sizes = {path: path.stat().st_size for path in needed}
    total = 0
    for path in walk(folder, named):
        sizes[path] = path.stat().st_size
        total += sizes[path]
        if total > MOST_BYTES or len(sizes) > MOST_FILES:
            raise InputError(_too_large(folder, sizes, total > MOST_BYTES))
    return list(sizes)


def _too_large(folder: Path, sizes: dict[Path, int], is_by_size: bool) -> str:
    weights: dict[Path, int] = {}
    for path in (each for each in sizes if each.is_relative_to(folder)):
        top = folder / path.relative_to(folder).parts[0]
        weights[top] = weights.get(top, 0) + (sizes[path] if is_by_size else 1)
    top = max(weights, key=weights.__getitem__)
    amount = size(weights[top]) if is_by_size else f"{weights[top]:,} files"
    return (
        f"{folder} is too large to send unasked: the limit is {size(MOST_BYTES)} and {MOST_FILES:,} files, "
        f"and {top.name} alone is {amount}{' or more' * top.is_dir()}. If the job needs it, put "
        f"`send: [{os.path.relpath(top)}]` in the spec. If not, list it in .gitignore."
    )


def walk(folder: Path, named: Collection[Path] = ()) -> Iterator[Path]:
    if any(folder.is_relative_to(each) for each in named):
        return iter(())
    repository = repository_of(folder) or folder
    above = [each for each in reversed(folder.parents) if each.is_relative_to(repository)]
    return _walk(folder, [rule for each in above for rule in _rules(each)], set(), set(named))


def _walk(folder: Path, rules: Rules, ancestors: set[Path], named: set[Path]) -> Iterator[Path]:
    rules, ancestors = rules + _rules(folder), ancestors | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path in named or path.name.startswith(TOKEN_PREFIX) or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_never_needed(path) and path.resolve() not in ancestors:
            yield from list(itertools.islice(_walk(path, rules, ancestors, named), MOST_FILES + 1)) or [path]


def everything(
    path: str, ancestors: frozenset[tuple[int, int]] = frozenset()
) -> Iterator[tuple[str, os.stat_result]]:
    """The files and empty folders that a path of `send` stands for, with their status. It follows links."""
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        yield path, status
    elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in ancestors:
        is_empty, ancestors = True, ancestors | {identity}
        with os.scandir(path) as children:
            for child in children:
                is_wanted = child.is_file() or (child.is_dir() and not _is_never_needed(Path(child.path)))
                if is_wanted and not child.name.startswith(TOKEN_PREFIX):
                    is_empty = False
                    yield from everything(child.path, ancestors)
        if is_empty:
            yield path, status


def _rules(folder: Path) -> Rules:
    paths = filter(Path.is_file, (folder / ".git" / "info" / "exclude", folder / ".gitignore"))
    lines = [line for path in paths for line in path.read_text("utf-8-sig", "surrogateescape").splitlines()]
    return [(folder, GitIgnoreSpec.from_lines(lines))] if lines else []


def _is_ignored(path: Path, rules: Rules) -> bool:
    """Whether git would ignore the path. The nearest .gitignore with a matching rule decides."""
    suffix = "/" if path.is_dir() else ""
    verdicts = (
        spec.check_file(f"{path.relative_to(base)}{suffix}").include for base, spec in reversed(rules)
    )
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_never_needed(folder: Path) -> bool:
    run = RunFolder(folder)
    is_run = run.event_log.exists() and run.file("logs").is_dir()
    return is_run or folder.name in (".git", "__pycache__") or (folder / "pyvenv.cfg").exists()
