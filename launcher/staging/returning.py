"""The launcher's copy of what the job wrote on a host that does not share our disk."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from launcher.records.protocol import Entry, Piece
from launcher.run_folder import RunFolder
from launcher.staging import delivery, listing
from launcher.staging.hashed_set import HashedSet


class HostFiles:
    """One host's output. A resumed run sends it back, and only a complete transfer replaces it."""

    def __init__(self, run: RunFolder, host: str) -> None:
        self._delivery = delivery.Delivery(lambda: run.files_from(host), is_durable=True)
        self._lent, self._offered = HashedSet(), HashedSet()  # names
        self.has_changed = False

    @property
    def folder(self) -> Path:
        return self._delivery.folder

    def lend(self) -> Iterator[listing.Item]:
        self._delivery.finish_commit()
        self._lent, folder = HashedSet(), os.path.abspath(self.folder)
        for name, status in listing.below(folder):
            self._lent.add(name)
            item = listing.item(f"{folder}/{name}", name, status)
            item.entry.is_output = True
            yield item

    def begin(self, beat: Callable[[], None]) -> None:
        self._offered, self.has_changed = HashedSet(), False
        self._delivery.begin(beat)

    def want(self, entries: Sequence[Entry]) -> list[int | None]:
        folder, is_new = self.folder, []
        for entry in entries:
            self._offered.add(name := os.fsdecode(entry.name))
            is_new.append(not (entry.is_unchanged and os.path.lexists(f"{folder}/{name}")))
        self.has_changed |= any(is_new)
        offsets = iter(self._delivery.want([each for each, new in zip(entries, is_new, strict=True) if new]))
        return [next(offsets) if new else None for new in is_new]

    def write(self, entry: Entry, piece: Piece) -> None:
        self._delivery.write(entry, piece)

    def commit(self) -> None:
        self._delivery.commit()
        for name, status in listing.below(self.folder) if self._lent.hashes else ():
            # The job has deleted it, as it does old checkpoints.
            if name in self._lent and name not in self._offered:
                with contextlib.suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(self.folder / name)

    def give_up(self, is_lasting: bool) -> Path | None:
        """Stops receiving. If the host cannot send the rest later, returns where the whole files are."""
        self._delivery.pause()
        with contextlib.suppress(OSError):
            return self._delivery.salvage() if self._delivery.has_begun and not is_lasting else None
        return None
