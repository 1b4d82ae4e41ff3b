"""The state of a `fit` between two steps, apart from its callbacks: variables and random numbers."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from launcher.data_parallel import snapshots
from launcher.data_parallel.snapshots import Snapshot
from launcher.data_parallel.step import captured_variables
from launcher.internals.keras3 import KerasAdapter


def variables(adapter: KerasAdapter, model: Any, graphs: Sequence[Any]) -> dict[str, Any]:
    """The model's variables, and all others that its training step uses, such as the state of a seed."""
    found = {
        f"{owner or 'weights'} {index}": each for (owner, index), each in adapter.variables(model).items()
    }
    owned = set(map(id, found.values()))
    others = {id(each): each for graph in graphs[:1] for each in captured_variables(graph).values()}
    unowned = (each for key, each in others.items() if key not in owned)
    return found | {f"other {at}": each for at, each in enumerate(unowned)}


def restore_variables(own: dict[str, Any], snapshot: Snapshot) -> None:
    for name, array in snapshot.variables.items():
        if name.startswith("metrics") and name not in own:  # Keras resets it before its next use.
            continue
        if name not in own or not own[name].shape.is_compatible_with(array.shape):
            raise RuntimeError(
                f"this fit cannot go on from its snapshot: the model has changed ({name}). Start a new run"
            )
        own[name].assign(array.value())


def random_state() -> bytes:
    return snapshots.encode_plain((random.getstate(), np.random.get_state())) or b""


def restore_random_state(state: bytes) -> None:
    if state:
        of_python, of_numpy = snapshots.decode_plain(state)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
