"""One random seed for a run, in place of those that its script leaves to chance.

Every start of the script, and every copy of it, then splits, shuffles and makes up its data alike.
"""

import functools
import itertools
import os
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

from launcher.internals import table
from launcher.internals.hooks import Function, around
from launcher.task import imports

_NO_GLOBAL_SEED = 87654321  # what TensorFlow then pairs an op's own seed with
_MOST_SEEDED_OPS = 2000  # TensorFlow keeps a kernel for each seed, for ever.


class SharedSeeds:
    def __init__(self, seed: int, is_script_once: bool) -> None:
        self._seed, self._is_script_once = seed, is_script_once
        self._for_datasets: random.Random | None = random.Random(seed + 1)
        self._ours: dict[str, Callable[[], None]] = {}  # how to reseed each generator that has our seed
        for name in ("random", "numpy.random"):
            imports.after(name, functools.partial(self._share, name))
        if is_script_once:
            imports.after("numpy.random", self._seed_new_generators)

    def install(self) -> None:
        """Seeds datasets and eager ops. A global seed would repeat each epoch's random augmentations."""
        import tensorflow as tf

        @table.DATASET_SEED.around
        def get_seed(original: Function, seed: Any) -> Any:
            is_unseeded = seed is None and tf.compat.v1.get_seed(1)[0] == _NO_GLOBAL_SEED
            if is_unseeded and self._for_datasets and tf.executing_eagerly():
                seed = self._for_datasets.getrandbits(30) + 1
            return original(seed)

        if not self._is_script_once:
            return
        dice, seeded = random.Random(self._seed + 3), itertools.count()

        @table.OP_SEED.around
        def get_op_seeds(original: Function, op_seed: Any) -> Any:
            found = original(op_seed)
            # Other threads would take their seeds in no fixed order.
            is_scripts = tf.executing_eagerly() and threading.current_thread() is threading.main_thread()
            if found[0] is None and is_scripts and next(seeded) < _MOST_SEEDED_OPS:
                return dice.getrandbits(30) + 1, dice.getrandbits(30)
            return found

    def withdraw(self) -> None:
        """Undoes our seeds. A script with its own strategy may count on each worker drawing other numbers."""
        self._for_datasets = None
        while self._ours:
            self._ours.popitem()[1]()

    def _seed_new_generators(self) -> None:
        """Seeds those that `default_rng()` and the like make, except in forked processes."""
        module = sys.modules["numpy.random.bit_generator"]
        os.register_at_fork(after_in_child=functools.partial(setattr, module, "randbits", module.randbits))
        vars(module)["randbits"] = random.Random(self._seed + 2).getrandbits

    def _share(self, name: str) -> None:
        module = sys.modules[name]
        self._ours[name] = module.seed
        module.seed(self._seed)

        @around(module, "seed")
        def script_seeds(original: Function, *args: Any, **kwargs: Any) -> Any:
            self._ours.pop(name, None)
            return original(*args, **kwargs)
