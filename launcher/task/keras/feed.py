"""Reading each batch of a shared call, and checking with an all-gather that the workers' batches fit."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.collectives.group import Group
from launcher.task.keras import batches
from launcher.task.keras.sources import Source
from launcher.task.workers import vocabularies

_ENDED, _UNEVEN = -1, -2  # in place of a number of rows
_LEAD_SENDS = (
    "the workers' batches differ, so all train on the lead's, which it sends at each step. Data that is "
    "the same on every worker avoids that; so does a dataset with `.shard()`, if each is to bring its own"
)


class Part(NamedTuple):
    batch: Any
    counts: tuple[int, ...] = ()  # of each worker's rows, if the batch has only this one's

    @property
    def total(self) -> int:
        return sum(self.counts) or batches.fixed_rows(self.batch) or 1


class Feed:
    def __init__(
        self, group: Group, read: Iterator[Any], source: Source | None, warn: Callable[[str], None]
    ) -> None:
        self._group, self._read, self._warn = group, read, warn
        self.spec = source.dataset.element_spec if source else None
        self._has_own_rows = bool(source and source.has_own_rows)
        self._is_distributed = bool(source and source.is_distributed)
        self._has_compared = False

    def __next__(self) -> Any:
        raise TypeError(
            "launch shares this input out, so only Keras's own train and test functions can read it"
        )

    def take(self, stop_flags: int = 0) -> tuple[Part | None, Any]:
        """The next batch, or None at the end of the data; and all workers' gathered `stop_flags`."""
        summary = [_ENDED, 0, 0]
        if (batch := next(self._read, None)) is not None:
            rows = batches.fixed_rows(batch)
            shapes = [each.shape[1:] for each in tf.nest.flatten(batch) if isinstance(each, tf.Tensor)]
            shapes_checksum = zlib.crc32(repr(shapes).encode())
            summary = [_UNEVEN if rows is None else rows, shapes_checksum, batches.fingerprint(batch)]
        summaries = self._group.all_gather_ints([*summary, stop_flags])
        return self._part(batch, summaries[:, :-1]), summaries[:, -1]

    def _part(self, batch: Any, summaries: Any) -> Part | None:
        are_alike = (summaries == summaries[0]).all() and not self._is_distributed
        if self._has_own_rows and not are_alike:
            return self._own_rows(batch, summaries)
        if summaries[0, 0] == _ENDED:
            return None
        if not are_alike:
            self._warn(_LEAD_SENDS)
            batch = self._group.broadcast(batch)
        return Part(batch)

    def _own_rows(self, batch: Any, summaries: Any) -> Part | None:
        counts = summaries[:, 0]
        if (counts == _UNEVEN).any() or len(set(summaries[counts > 0, 1])) > 1:
            raise ValueError(
                "the workers bring their own rows, and these don't make one batch: their tensors differ in "
                "shape. Pad them to one shape, or take `.shard()` out, so that launch splits the rows"
            )
        if not (counts > 0).any():
            return None
        if not self._has_compared:
            self._has_compared = True
            vocabularies.compare(self._group)
        part = Part(batch if counts[self._group.rank] > 0 else None, tuple(counts.clip(0).tolist()))
        is_dense = all(isinstance(each, tf.Tensor) for each in tf.nest.flatten(batch) if each is not None)
        return part if all(part.counts) and is_dense else whole(self._group, part)


def whole(group: Group, part: Part) -> Part:
    if not part.counts:
        return part
    return Part(batches.joined([each for each in group.all_gather(part.batch) if each is not None]))
