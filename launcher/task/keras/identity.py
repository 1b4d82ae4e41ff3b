"""What tells one call of `fit` from another, so that no call gets a snapshot that is not its own."""

import contextlib
import inspect
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.data_parallel.snapshots import encode_plain
from launcher.internals import datasets
from launcher.internals import tensorflow as internals
from launcher.internals.keras3 import KerasAdapter, is_callback

_DATA = ("x", "y", "sample_weight", "validation_data")
_FREE = ("self", "epochs", "verbose", "callbacks", "workers", "use_multiprocessing", "max_queue_size")
_MOST_BYTES, _MOST_TEXTS, _MOST_WEIGHTS = 1 << 26, 1000, 1 << 12  # of one array; larger ones are sampled


def of(adapter: KerasAdapter, model: Any, arguments: Mapping[str, Any]) -> dict[str, int]:
    """A checksum for each part of a call, under the name by which a change in that part is reported.

    Snapshots store these. So anything more to compare gets a new name, which an earlier snapshot just lacks.
    """
    weights = (adapter.tf_variable(each) for each in (model.weights if model.built else ()))
    optimizers = [each for each in vars(model).values() if isinstance(each, adapter.optimizers)]
    callbacks = _callbacks(arguments.get("callbacks"))
    return {
        "the model": _checksum(list(map(_settings, adapter.layers(model)))),
        "the model's first weights": _checksum(
            [
                _sample(internals.view(each.read_value()), _MOST_WEIGHTS)
                for each in weights
                if isinstance(each, tf.Variable)
            ]
        ),
        "the optimiser or the loss": _checksum(
            [_settings(getattr(model, "loss", None)), *map(_configuration, optimizers)]
        ),
        "the data": _checksum([list(_data(arguments.get(name))) for name in _DATA]),
        "the arguments of fit": _checksum(
            {name: each for name, each in arguments.items() if name not in _DATA + _FREE}
        ),
        "the numbers in the data's maps": _checksum([_constants(arguments.get(name)) for name in _DATA]),
        "the callbacks": _checksum([type(each).__name__ for each in callbacks]),
        "the hyperparameters": _checksum(list(map(_hyperparameters, callbacks))),
    }


def _callbacks(given: Any) -> list[Any]:
    return [each for each in tf.nest.flatten(getattr(given, "callbacks", given)) if not _only_shows(each)]


def _only_shows(callback: Any) -> bool:
    return callback is None or is_callback(callback, "ProgbarLogger")


def _hyperparameters(callback: Any) -> Any:
    """A tuner that skips finished trials renumbers its fits, and two trials may differ only in these."""
    if is_callback(callback, "LearningRateScheduler") and inspect.isfunction(schedule := callback.schedule):
        given = [*inspect.getclosurevars(schedule).nonlocals.values(), *(schedule.__defaults__ or ())]
        return [each for each in given if isinstance(each, int | float)]
    trial = vars(callback).get("trial")  # KerasTuner's callback has one.
    values = getattr(getattr(trial, "hyperparameters", None), "values", None)
    return values if isinstance(values, dict) else None


def _constants(data: Any) -> list[int]:
    stages = datasets.stages(data) if isinstance(data, tf.data.Dataset) else ()
    return [zlib.crc32(each) for stage in stages for each in datasets.constants(stage)]


def _checksum(value: Any) -> int:
    return zlib.crc32(encode_plain(value) or b"")


def _settings(owner: Any) -> Any:
    """An object's class and its plain public attributes, without its name, which Keras numbers."""
    if owner is None or isinstance(owner, str):
        return owner
    own = {name: each for name, each in getattr(owner, "__dict__", {}).items() if not name.startswith("_")}
    kept = {
        name: getattr(each, "__name__", None) or encode_plain(each)
        for name, each in sorted(own.items())
        if name not in ("name", "built", "stop_training", "stop_evaluating", "stop_predicting", "history")
        and (
            isinstance(each, bool | int | float | str | tuple) or (callable(each) and "_function" not in name)
        )
    }
    return getattr(owner, "__name__", type(owner).__name__), getattr(owner, "trainable", None), kept


def _configuration(optimizer: Any) -> Any:
    def without_names(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: without_names(each)
                for key, each in value.items()
                if key not in ("name", "shared_object_id")
            }
        return encode_plain(value)

    try:
        return type(optimizer).__name__, without_names(optimizer.get_config())
    except (NotImplementedError, TypeError, ValueError):  # for a schedule of the user's own
        return _settings(optimizer)


def _data(value: Any) -> Iterator[Any]:
    if isinstance(value, tf.data.Dataset):
        for stage in datasets.stages(value):
            yield type(stage).__name__, datasets.op_kinds(stage)
            yield from _data(datasets.tensors(stage))
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value[:: 1 + len(value) // _MOST_TEXTS]:
            yield from _data(each)
    elif isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        yield from _data(tf.nest.flatten(value, expand_composites=True))
    elif hasattr(value, "__array__") and hasattr(value, "shape"):
        yield tuple(map(int, value.shape)), _contents(value)
    elif hasattr(value, "__getitem__") and hasattr(value, "__len__") and hasattr(value, "__dict__"):
        yield type(value).__name__, len(value)
        yield from _data([each for each in vars(value).values() if isinstance(each, np.ndarray)])
    else:
        yield encode_plain(value) or type(value).__name__


def _contents(array: Any) -> Any:
    if tf.is_tensor(array):
        array = np.asarray(internals.view(tf.convert_to_tensor(array)))  # A scalar string comes as bytes.
    if len(array.shape) and not isinstance(array, np.ndarray):  # It may be on a disk, as HDF5's are.
        array = array[:: 1 + 8 * int(np.prod(array.shape)) // _MOST_BYTES]
    array = np.asarray(array)
    if array.dtype.kind in "OSU":
        return list(map(_text, _sample(array, _MOST_TEXTS).tolist()))
    return zlib.crc32(_sample(array, _MOST_BYTES // array.itemsize).tobytes())


def _text(text: Any) -> Any:
    """A checksum of a text. A path counts by its file's name and size, since its folder may be temporary."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(text, str | bytes) and len(text) < 4096:
            return os.fsencode(os.path.basename(text)), os.path.getsize(text)
    return zlib.crc32(text if isinstance(text, bytes) else ascii(text).encode())


def _sample(array: Any, most: int) -> Any:
    return array.flat[:: 1 + array.size // most]
