"""Choosing the number of chunks for each stack of `launcher.recurrent`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from launcher.task.placing.placer import Placer

_LEAST_MEASURED = 4  # chunks; whole sequences would hide that layers can overlap


def install(placer: Placer) -> None:
    import tensorflow as tf

    from launcher.recurrent import chunks

    @contextlib.contextmanager
    def choose(stack: Any, x: Any) -> Iterator[int | None]:
        count = placer.placement.chunks.get(stack.name)
        can_overlap = len(stack.layers) > 1 and all(len(layer) == 1 for layer in stack.layers)
        if placer.trial and placer.trial.measures and can_overlap:
            shape = [*tf.TensorShape(getattr(x, "shape", None)).with_rank(3)]
            steps, batch = shape[:2] if stack.time_major else shape[1::-1]
            count = max(_LEAST_MEASURED, chunks.default_count(steps, batch, stack.output_size))
        if count:
            placer.chunks[stack.name] = count
        with tf.name_scope(stack.name):  # So that two stacks' layers have names of their own.
            yield count

    chunks.set_chooser(choose)
