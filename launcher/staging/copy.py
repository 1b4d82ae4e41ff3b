"""What a host that cannot see the job is sent, and whether a job failed on what was left out."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import InputError
from launcher.protocol import File
from launcher.staging import selection, transfer
from launcher.staging.source import Source
from launcher.text import plural, size

_MISSING = re.compile(
    r"^.*(No such file|not ?found|does not exist|No module named|No files matched"
    r"|(cannot|unable to|failed to) (open|find)).*",
    re.IGNORECASE | re.MULTILINE,
)
_NAMED = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'"=]*[\w-][./][^\s'";:,]*\w)""")


class Copy:
    """The whole project where that fits the limit, so that sibling packages import. Else the job's folder."""

    def __init__(self, source: Source) -> None:
        self._source, self.folder = source, source.folder
        paths = selection.files(source.folder, source.needed)
        if source.project != source.folder:
            with contextlib.suppress(InputError):
                paths, self.folder = [*paths, *selection.files(source.project, source.needed)], source.project
        self._paths = {self.name_of(path): path for path in paths}
        self._links: dict[Path, Path] = {}
        if source.file and source.file.is_symlink():
            self._add_target(source.file)

    def __str__(self) -> str:
        count = plural(sum(path.is_file() for path in self._paths.values()), "file")
        return count if self.folder == self._source.project else f"{count} ({self._too_large()})"

    def name_of(self, path: Path) -> Path:
        return "job" / path.relative_to(self._source.root)

    def pieces(self) -> Iterator[File]:
        for name, path in self._paths.items():
            if target := self._links.get(name):
                yield File(os.fsencode(name), link=os.fsencode(os.path.relpath(target, name.parent)))
            else:
                yield from transfer.pieces(path.resolve(), name)

    def left_out(self, error: str, stage: Path) -> str | None:
        """Advice, if the error names something that is here and was not sent."""
        source, sent = self._source, {each for path in self._paths.values() for each in (path, *path.parents)}
        for line in _MISSING.finditer(error):
            for name in map("".join, _NAMED.findall(line[0])):
                here = [source.cwd / name.replace(str(stage / "job"), str(source.root))]
                if "No module named" in line[0]:
                    folders, stem = (source.folder, source.cwd, source.project), name.replace(".", "/")
                    here = [folder / f"{stem}{end}" for folder in folders for end in (".py", "/__init__.py")]
                for path in (Path(os.path.normpath(each)) for each in here):
                    if path not in sent and os.path.exists(path) and not _is_installed(path):
                        return f"{path} is on this machine, and was not sent: {self._why_not(path)}."
        return None

    def _add_target(self, link: Path) -> None:
        """Python imports from the folder that a script really is in."""
        real, root = link.resolve(), self._source.root.resolve()
        folder = "job" / real.parent.relative_to(root) if real.is_relative_to(root) else Path("linked")
        for path in selection.files(real.parent, [real]):
            self._paths.setdefault(folder / path.relative_to(real.parent), path)
        self._links[self.name_of(link)] = folder / real.name

    def _why_not(self, path: Path) -> str:
        cure = "Put it where the host can read it"
        if path.is_relative_to(self.folder):
            return f"it is ignored by git, or in a run folder. {cure}, or take it out of .gitignore"
        if path.is_relative_to(self._source.project):
            return f"{self._too_large()}. {cure}, or list what is large in .gitignore"
        return f"it is outside {self.folder}. {cure}, or move it there"

    def _too_large(self) -> str:
        limit = f"{size(transfer.MOST_BYTES)} or {selection.MOST_FILES:,} files"
        return f"all of {self._source.project} is over {limit}"


def _is_installed(path: Path) -> bool:
    """A traceback's own frames are no missing files."""
    return any(part in ("site-packages", "dist-packages") for part in path.parts)
