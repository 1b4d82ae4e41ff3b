"""Dealing a batch's rows out, once the workers know that they have the same batch.

Each step's message carries a fingerprint of the next batch, so that knowing costs no message of its own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from launcher.task.keras import batches
from launcher.task.keras.sources import Source
from launcher.task.keras.step.compiled import Part
from launcher.task.workers.group import Group

_ENDED, _INDIVISIBLE = -1, 0  # in place of a number of rows
NOTE_LENGTH = 3
_LEAD_SENDS = (
    "the workers' batches differ, so the lead sends its own to the others. The result is right, but each "
    "step is slower. Data that is random in the same way everywhere, such as with a seed, avoids that"
)
_CANNOT_DIVIDE = (
    "a batch's tensors don't all have the same number of rows, so it cannot be shared out: every worker "
    "computes all of it"
)


class Feed:
    def __init__(
        self, group: Group, read: Iterator[Any], source: Source | None, warn: Callable[[str], None]
    ) -> None:
        self._group, self._read, self._warn = group, read, warn
        self._has_own_rows = bool(source and source.has_own_rows)
        self._is_distributed = bool(source and source.is_distributed)
        self._epoch_length = (source.steps or source.count) if source else 1
        self._batch: Any = None
        self._steps = 0
        self.notes: Any = None  # each worker's, on the batch that it holds

    def __next__(self) -> Any:
        raise TypeError(
            "launch shares this input out, so only Keras's own train and test functions can read it"
        )

    def read(self) -> list[int]:
        """Take the next batch, and return this worker's note on it."""
        self._batch = batch = next(self._read, None)
        if batch is None:
            return [_ENDED, 0, 0]
        return [batches.fixed_rows(batch) or _INDIVISIBLE, *divmod(batches.fingerprint(batch), 1 << 16)]

    def read_ahead(self) -> list[int] | None:
        """Not past an epoch's end: a callback may be about to change the data."""
        self._steps += 1
        if self._steps == self._epoch_length:
            self._steps = 0
            return None
        return self.read()

    def deal(self) -> Part | None:
        """This worker's part of the batch that the notes are on. None at the end of the data."""
        notes, batch = self.notes, self._batch
        are_alike = (notes == notes[0]).all() and not self._is_distributed
        if self._has_own_rows and not are_alike:
            return self._own_rows(notes[:, 0])
        if (total := int(notes[0, 0])) == _ENDED:
            return None
        if not are_alike:
            self._warn(_LEAD_SENDS)
            batch = self._group.leads(batch)
        if total == _INDIVISIBLE:
            self._warn(_CANNOT_DIVIDE)
            return Part(batch, 0, 0, 0, is_divisible=False)
        rank, size = self._group.rank, self._group.size
        if (
            total < size
        ):  # Many layers fail on no rows, so the others compute the lead's and count for nothing.
            return Part(batch, 0, total, total, is_present=not rank)
        return Part(batch, total * rank // size, total * (rank + 1) // size, total)

    def _own_rows(self, counts: Any) -> Part | None:
        counts, rank, batch = np.maximum(counts, 0), self._group.rank, self._batch
        if not counts.any():
            return None
        lender = int(counts.argmax())
        if not counts.all():
            lent = self._group.collect(batch if rank == lender else None)[lender]
            batch = batch if counts[rank] else lent
        return Part(
            batch, 0, int(counts[rank] or counts[lender]), int(counts.sum()), is_present=bool(counts[rank])
        )
