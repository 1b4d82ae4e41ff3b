"""Reading Keras's batches on the lead, one ahead where that lets rows travel or be prepared meanwhile."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from launcher.data_parallel.lead import Lead, Scatter
from launcher.data_parallel.pipeline import Pipeline
from launcher.task.keras import batches
from launcher.task.keras.traced import TracedStep
from launcher.task.tracing import pace


class MovedDataset:
    """Stands in for a dataset whose maps the workers apply."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __iter__(self) -> "_MovedIterator":
        return _MovedIterator(self._pipeline)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipeline.original, name)


class _MovedIterator:
    """Gives a Reader the raw batches, and anybody else what the original dataset would give."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.raw = pipeline, iter(pipeline.raw)
        self.element_spec = pipeline.original.element_spec
        self.traced_rows: set[int] = set()
        self.scatters = True  # until a step proves to need whole batches

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.pipeline.whole(next(self.raw))


class _Read(NamedTuple):
    batch: Any = None  # None at the end
    scatter: Scatter | None = None
    error: Exception | None = None


# By its iterator, which outlives a step function that a callback makes anew or calls with other data.
_read_ahead: weakref.WeakKeyDictionary[Any, _Read] = weakref.WeakKeyDictionary()


class Reader:
    def __init__(self, lead: Lead, traced: TracedStep, data: Any) -> None:
        self._data, self._lead, self._traced = data, lead, traced
        self._moved = data if isinstance(data, _MovedIterator) else None
        self._iterator = self._moved.raw if self._moved else iter(data)
        self._spec = getattr(data, "element_spec", None)

    def step(self, reads_ahead: bool) -> tuple[Any, int] | None:
        """The step's result and its rows, or None at the end of the data."""
        lead, moved = self._lead, self._moved
        ahead = None if self._spec is None else _read_ahead.pop(self._data, None)
        batch, scatter, error = ahead or self._read(is_sent_ahead=False)
        lead.flush()
        if error:
            raise error
        if batch is None:
            return None
        reads_ahead &= self._spec is not None
        if reads_ahead and (lead.spans_hosts or (moved and moved.scatters)):
            _read_ahead[self._data] = self._read(is_sent_ahead=True)
        if moved:
            if scatter and scatter.prepared:
                with pace.waiting_for_input():
                    own = moved.pipeline.element(scatter.prepared.result().tensors)
                concrete = self._traced.concrete(own, self._spec, scatter.total)

                def whole() -> list[Any]:
                    return [*batches.tensors(moved.pipeline.whole(batch)), *concrete.captured_inputs]

                if lead.takes_prepared_rows(concrete, scatter.total):
                    inputs = [*batches.tensors(own), *concrete.captured_inputs]
                    return lead.run(concrete, inputs, scatter, whole), scatter.total
                moved.scatters = False
            with pace.waiting_for_input():
                batch, scatter = moved.pipeline.whole(batch), None
        concrete = self._traced.concrete(batch, self._spec)
        inputs = [*batches.tensors(batch), *concrete.captured_inputs]

        def read_ahead() -> None:
            """Reads the next batch while the other workers compute, so that they do not wait for it."""
            if reads_ahead and self._data not in _read_ahead:
                _read_ahead[self._data] = self._read(is_sent_ahead=False)

        result = lead.run(concrete, inputs, scatter, meanwhile=read_ahead)
        return result, batches.fixed_rows(batch) or 1

    def skip(self) -> bool:
        """Reads a batch, and traces its step without running it. False at the end of the data."""
        if (batch := next(self._iterator, None)) is None:
            return False
        batch, moved = batches.as_tensors(batch), self._moved
        if not moved:
            self._traced.concrete(batch, self._spec)
        elif (rows := len(batch[0])) not in moved.traced_rows:
            moved.traced_rows.add(rows)
            self._traced.concrete(moved.pipeline.whole(batch), self._spec)
        return True

    def _read(self, is_sent_ahead: bool) -> _Read:
        try:
            batch = batches.as_tensors(next(self._iterator))
        except StopIteration:
            return _Read()
        except Exception as error:  # It is raised when its batch's step comes.
            return _Read(error=error)
        if moved := self._moved:
            scatter = self._lead.scatter(batch, moved.pipeline.preparer) if moved.scatters else None
            return _Read(batch, scatter)
        return _Read(batch, self._lead.scatter(batches.tensors(batch)) if is_sent_ahead else None)
