"""`predict` in rounds: the workers take whole batches in turn, and then swap their outputs."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from launcher.task.keras import batches, timing
from launcher.task.keras.sources import Source
from launcher.task.workers.group import Group

_MOST_BATCHES_EACH = 32
_MOST_ELEMENTS = 1 << 24


class Rounds:
    """Yields each batch's outputs. Rounds begin short, so that the progress bar moves."""

    def __init__(
        self, group: Group, source: Source, predict: Callable[[Any], Any], meet: Callable[[int], bool]
    ) -> None:
        """`meet` says whether all workers are here, with the same weights and this fingerprint."""
        self._group, self._predict, self._meet = group, predict, meet
        self._read = itertools.islice(source.read(), source.steps)
        self._is_distributed = source.is_distributed
        self._ready: collections.deque[Any] = collections.deque()
        self._each, self._is_alone = 1, False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        rows = 0
        if not self._ready:
            self._ready.extend(self._own_rows() if self._is_distributed else self._round())
            rows = sum(batches.fixed_rows(each) or 1 for each in self._ready)
        if not self._ready:
            raise StopIteration
        timing.count_rows(rows)
        return self._ready.popleft()

    def _round(self) -> list[Any]:
        group, taken, elements = self._group, [], 0
        for batch in itertools.islice(self._read, 1 if self._is_alone else self._each * group.size):
            taken.append(batch)
            if (elements := elements + batches.size(batch)) > _MOST_ELEMENTS and not len(taken) % group.size:
                break
        self._each = min(_MOST_BATCHES_EACH, 2 * self._each)
        # Workers with other inputs or weights each get their own predictions.
        self._is_alone = self._is_alone or len(taken) < 2 or not self._meet(batches.fingerprint(taken))
        if self._is_alone:
            return list(map(self._predict, taken))
        outputs = group.collect(list(map(self._predict, taken[group.rank :: group.size])))
        return [outputs[at % group.size][at // group.size] for at in range(len(taken))]

    def _own_rows(self) -> list[Any]:
        if (batch := next(self._read, None)) is None:
            return []
        parts = self._group.collect(self._predict(batch) if batches.fixed_rows(batch) else None)
        return [joined([part for part in parts if part is not None])]


def joined(outputs: list[Any]) -> Any:
    def concat(*parts: Any) -> Any:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts))
        return tf.concat(parts, 0) if parts[0].shape.rank else tf.stack(parts)

    return tf.nest.map_structure(concat, *outputs) if outputs[1:] else outputs[0]
