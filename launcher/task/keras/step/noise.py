"""Each worker draws its own dropout masks and noise, even where the script has set a seed."""

import os
from typing import Any

import tensorflow as tf

from launcher.task import hooks
from launcher.task.hooks import Function
from launcher.task.keras.flavours import Flavour
from launcher.task.keras.step.shared import SharedStep

_APART = 1_000_003  # Seeds count up from where they begin.


def install(step: SharedStep, flavour: Flavour) -> None:
    if not (offset := step.group.rank * _APART):
        return
    if step.graph:  # TensorFlow's own random ops take their seeds from the graph's.
        seed = step.graph.seed
        step.graph.seed = int.from_bytes(os.urandom(4)) if seed is None else seed + offset
    else:
        for name in ("uniform", "normal", "truncated_normal"):
            step.around(tf.random, name)(lambda *args, **kwargs: _with_other_seed(offset, *args, **kwargs))
    if generator := getattr(getattr(flavour.keras, "random", None), "SeedGenerator", None):
        hooks.need(generator, "next")

        @step.around(generator, "next")
        def next_seed(original: Function, *args: Any, **kwargs: Any) -> Any:
            # The generator's state is left alike on all workers.
            seed = tf.convert_to_tensor(original(*args, **kwargs))
            return seed + tf.constant([offset % 2**30, 0], seed.dtype)


def _with_other_seed(offset: int, original: Function, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
    drawn = tf.compat.v1.get_seed(seed)[1]
    return original(*args, **kwargs) if drawn is None else original(*args, seed=drawn + offset, **kwargs)
