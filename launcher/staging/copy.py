"""What a host that cannot see the job is sent, and whether a job failed on what was left out."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher import text
from launcher.errors import InputError
from launcher.records.protocol import Entry
from launcher.staging import listing, selection, transfer
from launcher.staging.source import Source

_MISSING = re.compile(
    r"^.*(No such file|not ?found|does not exist|No module named|No files matched"
    r"|(cannot|unable to|failed to) (open|find)).*",
    re.IGNORECASE | re.MULTILINE,
)
_NAMED = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'"=]*[\w-][./][^\s'";:,]*\w)""")


class Copy:
    """The files to send: the whole project, so that sibling packages import, or else the job's folder.

    The project goes if it fits the limits. What `send` names goes too. Without `has_code`, which servers do
    not need, only that goes.
    """

    def __init__(self, source: Source, has_code: bool = True) -> None:
        self._source, self.folder, self._has_code = source, source.folder, has_code
        paths = selection.files(source.folder, source.needed, source.named) if has_code else []
        if has_code and source.project != source.folder:
            with contextlib.suppress(InputError):
                paths += selection.files(source.project, source.needed, source.named)
                self.folder = source.project
        self._paths = {self.name_of(path): path for path in paths}
        self._links: dict[Path, Path] = {}
        if has_code and source.file and source.file.is_symlink():
            self._add_target(source.file)

    def __str__(self) -> str:
        named = [os.path.relpath(each) for each in self._source.named]
        return text.listing([str(self.folder)] * self._has_code + named, 4)

    @property
    def remark(self) -> str:
        """Why the copy is less than the whole project, if it is."""
        return f" ({self._too_large()})" if self._has_code and self.folder != self._source.project else ""

    def name_of(self, path: Path) -> Path:
        return "job" / path.relative_to(self._source.root)

    def items(self) -> Iterator[listing.Item]:
        for name, path in self._paths.items():
            if target := self._links.get(name):
                link = os.fsencode(os.path.relpath(target, name.parent))
                yield listing.Item(str(path), Entry(os.fsencode(name), link=link))
            else:
                item = listing.item(str(path), str(name), path.stat())
                item.entry.is_cached = item.entry.size > transfer.PIECE_BYTES
                yield item
        listed = set(map(str, self._paths))
        for named in self._source.named:
            start, top = len(str(named)), str(self.name_of(named))
            for found, status in selection.everything(str(named)):
                if (whole_name := top + found[start:]) not in listed:
                    item = listing.item(found, whole_name, status)
                    item.entry.is_cached = True
                    yield item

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
                    is_sent = path in sent or any(map(path.is_relative_to, source.named))
                    if not is_sent and os.path.exists(path) and not _is_installed(path):
                        return f"{path} is on this machine, and was not sent: {self._why_not(path)}."
        return None

    def _add_target(self, link: Path) -> None:
        """Adds the folder of a linked script's target, since Python imports from there."""
        real, root = link.resolve(), self._source.root.resolve()
        folder = "job" / real.parent.relative_to(root) if real.is_relative_to(root) else Path("linked")
        for path in selection.files(real.parent, [real], self._source.named):
            self._paths.setdefault(folder / path.relative_to(real.parent), path)
        self._links[self.name_of(link)] = folder / real.name

    def _why_not(self, path: Path) -> str:
        cure = f"To send it, put `send: [{os.path.relpath(path)}]` in the spec"
        if not self._has_code:
            return f"a server gets only what `send` names. {cure}"
        if path.is_relative_to(self.folder):
            return f"it is ignored by git, or in a run folder. {cure}"
        if path.is_relative_to(self._source.project):
            return f"{self._too_large()}. {cure}"
        return f"it is outside {self.folder}. {cure}, and have the job use that relative path"

    def _too_large(self) -> str:
        limit = f"{text.size(selection.MOST_BYTES)} or {selection.MOST_FILES:,} files"
        return f"all of {self._source.project} is over {limit}"


def _is_installed(path: Path) -> bool:
    """Whether the path is a library's. A traceback names those, and they are not missing files."""
    return any(part in ("site-packages", "dist-packages") for part in path.parts)
