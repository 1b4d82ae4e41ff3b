"""What callbacks have changed since training began. Nothing else is kept, so new settings count.

A snapshot names a callback's attribute as the callback does, and any other value by its namespace's path, a
NUL and its name. The name has a prefix if the value is not a collection that was changed in place.
"""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.data_parallel.snapshots import decode_plain, encode_plain
from launcher.internals.keras3 import KerasAdapter, choose_direction, is_callback, is_progress_bar
from launcher.task.keras import callback_values
from launcher.task.keras.reachable import Namespace, Search, names_in

_BEGIN_AFRESH = ("TensorBoard", "BackupAndRestore")
_REBOUND, _STATE = "=", "#"  # The name has another value; or its object, such as a file, has another state.
_Place = tuple[int, str]  # a callback's position, and a value's name


class _Found(NamedTuple):
    value: Any
    data: bytes
    checksum: int


class CallbackStates:
    def __init__(self, adapter: KerasAdapter, model: Any, callbacks: Sequence[Any]) -> None:
        self._adapter, self._model, self.all = adapter, model, callbacks
        self.kept = [
            each for each in callbacks if not (is_progress_bar(each) or is_callback(each, *_BEGIN_AFRESH))
        ]
        self._datasets: dict[int, Any] = {}  # by id: what was large before training, and so is not compared
        self._first = self._unskipped = self._checksums(is_first=True)
        self._of_input: set[_Place] = set()

    @property
    def bests(self) -> list[Any]:
        checkpoints = (each for each in self.kept if is_callback(each, "ModelCheckpoint"))
        return [each.best for each in checkpoints if each.save_best_only]

    def texts(self) -> dict[str, str]:
        """The texts and paths that callbacks can reach, other than in lists."""
        search, found = self._search(), dict[str, str]()

        def take(at: int, space: Namespace, key: str) -> bool:
            if isinstance(value := space.values[key], str | os.PathLike):
                found[f"{at} {space.path}{key}"] = os.fsdecode(value)
            return isinstance(value, list | tuple | os.PathLike)

        for at, callback in enumerate(self.kept):
            search.from_callback(callback, functools.partial(take, at))
        return found

    def changes(self, signal_handlers: Sequence[Any]) -> list[dict[str, bytes]]:
        """Each callback's changed values. A handler's flags are left out, or they would stop the next run."""
        codes = [each.__code__ for each in signal_handlers if hasattr(each, "__code__")]
        flags = {name for code in codes for name in (*names_in(code), *code.co_freevars)}
        changes: list[dict[str, bytes]] = [{} for _ in self.kept]
        for (at, name), now in self._values():
            first, (path, _, key) = self._first.get((at, name)), name.rpartition("\0")
            is_flag = key in flags and (bool(path) or isinstance(now.value, bool))
            if not (is_flag or (first and first.checksum == now.checksum)):
                is_same = name.startswith(_STATE) or (first and first.value is now.value)
                changes[at][name if is_same else _REBOUND + name] = now.data
        return changes

    @contextlib.contextmanager
    def called_while_skipping(self) -> Iterator[None]:
        self._note_what_the_input_changed()
        yield
        self._unskipped = self._checksums()

    def restore(self, changes: Sequence[Mapping[str, bytes]]) -> list[str]:
        """Returns the names of the values that have no place in this run of the script."""
        self._note_what_the_input_changed()
        search, lost = self._search(), []
        for at, (callback, changed) in enumerate(zip(self.kept, changes, strict=True)):
            if changed:
                choose_direction(callback)
            spaces = search.from_callback(callback, lambda *_: False)
            for name, data in changed.items():
                is_inputs = (at, name.removeprefix(_REBOUND)) in self._of_input
                if not (is_inputs or self._put(spaces, name, data)):
                    lost.append(name.lstrip(_REBOUND + _STATE).replace("\0", "").removeprefix("__main__."))
        return lost

    def _note_what_the_input_changed(self) -> None:
        """What changes while no callback is called, such as a generator's place, is right already."""
        for place, now in self._values():
            before = self._unskipped.get(place)
            if "\0" in place[1] and not (before and before.checksum == now.checksum):
                self._of_input.add(place)

    def _put(self, spaces: Sequence[Namespace], name: str, data: bytes) -> bool:
        path, _, key = name.lstrip(_REBOUND + _STATE).rpartition("\0")
        spaces = [each for each in spaces if each.path == path]
        own = next((each.values[key] for each in spaces if key in each.values), None)
        if name.startswith(_STATE):
            if is_there := self._state_of(own) is not None:
                callback_values.set_state(self._unwrapped(own), data)
            return is_there
        value = decode_plain(data)
        if not name.startswith(_REBOUND) and callback_values.refill(own, value):
            return True
        try:
            spaces[0].bind(key, value)
        except (TypeError, IndexError):
            return False
        return True

    def _checksums(self, is_first: bool = False) -> dict[_Place, _Found]:
        return {place: each._replace(data=b"") for place, each in self._values(is_first)}

    def _values(self, is_first: bool = False) -> Iterator[tuple[_Place, _Found]]:
        """Every value that a snapshot can hold."""
        search, found = self._search(), dict[_Place, _Found]()

        def take(at: int, space: Namespace, key: str) -> bool:
            value, name = space.values[key], f"{space.path}\0{key}" if space.path else key
            if is_first and space.path and callback_values.is_large(value):
                self._datasets[id(value)] = value
            if space.path and id(value) in self._datasets:
                return False
            if (data := encode_plain(value)) is None:
                data, name = self._state_of(value), _STATE + name
            if data is not None:
                found[at, name] = _Found(value, data, zlib.crc32(data))
            return data is not None

        for at, callback in enumerate(self.kept):
            search.from_callback(callback, functools.partial(take, at))
            yield from found.items()
            found.clear()

    def _search(self) -> Search:
        self._models_own = set(map(id, self._adapter.variables(self._model).values()))
        return Search(self._model, self.all, self._weights_of)

    def _weights_of(self, value: Any) -> list[Any] | None:
        """The variables of a model, a layer, a metric or an optimiser. None for anything else."""
        keras = self._adapter.keras
        if isinstance(value, keras.metrics.Metric):
            return list(value.variables)
        if isinstance(value, keras.layers.Layer):
            return list(value.weights)
        return self._adapter.variables_of(value) if isinstance(value, self._adapter.optimizers) else None

    def _unwrapped(self, value: Any) -> Any:
        """The variable inside one of Keras 3's. In early releases, a weight is no `keras.Variable`."""
        inner = getattr(value, "value", None) if tf.is_tensor(value) else None
        return inner if isinstance(inner, tf.Variable) else value

    def _state_of(self, value: Any) -> bytes | None:
        value = self._unwrapped(value)
        return None if id(value) in self._models_own else callback_values.state_of(value)
