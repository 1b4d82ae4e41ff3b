"""One `fit`, `evaluate`, `predict` or `*_on_batch` that every copy of the script makes together."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from launcher.internals.keras3 import Input, KerasAdapter
from launcher.task.keras import batches, feed, timing
from launcher.task.keras.feed import Feed, Part
from launcher.task.keras.sources import Source, shuffled_by
from launcher.task.keras.stopping import Stopping
from launcher.task.keras.traced import EAGER, TracedStep
from launcher.task.keras.weights import Weights
from launcher.task.workers.barrier import Purpose
from launcher.task.workers.membership import Membership


class _Call:
    def __init__(
        self, membership: Membership, adapter: KerasAdapter, model: Any, outer: "SharedCall | None"
    ) -> None:
        self.model, self._membership, self._adapter = model, membership, adapter
        self.weights: Weights = Weights(membership, adapter, model, outer.weights if outer else None)

    def _compute(self, traced: TracedStep, part: Part, spec: Any) -> Any:
        mirrored = self._membership.mirrored
        if self.model.run_eagerly:
            self._membership.notices.not_shared(EAGER)
            return self._repeat(lambda: traced.call(feed.whole(mirrored.group, part).batch))
        concrete = traced.concrete(part.batch, spec, sum(part.counts))
        step = mirrored.step(concrete)
        self.weights.synchronize_if_due(concrete)
        if not (step and step.takes_own_rows):
            part = feed.whole(mirrored.group, part)
        if results := step and step.run(concrete, batches.tensors(part.batch), part.counts):
            return results[0]
        return self._repeat(lambda: concrete(feed.whole(mirrored.group, part).batch))

    def _repeat(self, compute: Callable[[], Any]) -> Any:
        """Runs a step that is not shared: each worker computes all of it, and takes the lead's result."""
        result = self._membership.mirrored.group.broadcast(compute())
        self.weights.broadcast()
        return result


class SharedCall(_Call):
    """A call that trains or evaluates. For validation, `outer` is the call of `fit`."""

    def __init__(
        self, membership: Membership, adapter: KerasAdapter, model: Any, mode: str, outer: "SharedCall | None"
    ) -> None:
        super().__init__(membership, adapter, model, outer)
        assert membership.barrier
        self.group, self.mode = membership.barrier.group, mode
        flag = "stop_training" if mode == "train" else "stop_evaluating"
        self.stopping: Stopping = Stopping(membership.barrier, model, flag, outer.stopping if outer else None)
        self._warn = membership.notices.warn
        self._kept: list[Any] = []

    def substitute(self, make: Callable[[], Input], x: Any, steps: int | None) -> Input:
        seed = int(self.group.all_gather_ints([random.SystemRandom().getrandbits(30)])[0, 0])
        with shuffled_by(seed, self._kept):
            source = Source(make(), x, steps, lambda own: Feed(self.group, own.read(), own, self._warn))
        source.agree_on_count(self.group)
        return Input(source, source.count)

    def run(self, traced: TracedStep, data: Any) -> Any:
        """What Keras's `train_function` or `test_function` does with its iterator."""
        is_one_batch = not isinstance(data, Feed)
        fed = Feed(self.group, map(batches.as_tensors, data), None, self._warn) if is_one_batch else data
        results: list[Any] = []
        for _ in range(1 if is_one_batch else self._adapter.steps_per_execution(self.model)):
            part, stop_flags = fed.take(self.stopping.stop_flags)
            if not part:
                break
            results.append(self._compute(traced, part, fed.spec))
            timing.count_rows(part.total)
            self.stopping.obey(stop_flags)
        if not results:
            raise StopIteration
        return results[-1]


class SharedPredict(_Call):
    """A call that predicts. A worker does it alone unless all come with the same input and weights."""

    mode = "predict"
    traced: TracedStep

    def substitute(self, make: Callable[[], Input], x: Any, steps: int | None) -> Input:
        source = Source(make(), x, steps, self._predictions)
        return Input(source, source.count)

    def run(self, traced: TracedStep, data: Any) -> Any:
        return batches.joined(self._adapter.serve_predictions(self.model, data))

    def _predictions(self, source: Source) -> Iterator[Any]:
        membership, spec = self._membership, source.dataset.element_spec
        read = itertools.islice(source.read(), source.steps)
        if source.is_distributed and membership.wait_at_barrier(Purpose.PREDICT, "distributed"):
            fed = Feed(membership.mirrored.group, read, source, membership.notices.warn)
            while part := fed.take()[0]:
                yield self._compute(self.traced, part, spec)
                timing.count_rows(part.total)
            return
        is_alone, weights = self.model.run_eagerly, None
        for batch in read:
            concrete = self.traced.call if self.model.run_eagerly else self.traced.concrete(batch, spec)
            weights = weights or self.weights.fingerprint()
            is_alone = is_alone or not membership.wait_at_barrier(
                Purpose.PREDICT, (batches.fingerprint(batch), weights)
            )
            outputs = concrete(batch) if is_alone else self._compute(self.traced, Part(batch), spec)
            timing.count_rows(batches.fixed_rows(batch) or 1)
            yield outputs
