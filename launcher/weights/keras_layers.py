"""A Keras model's configuration to its recurrent layers, with every setting accounted for."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from launcher.weights.candidates import Candidate
from launcher.weights.layout import GATES, Cell, Kind, Recurrent, WeightsError, cell, refuse

_CLASS = re.compile(r"(CuDNN)?(LSTM|GRU)(Cell)?")
_MODELS = ("Sequential", "Functional", "Model")
_NO_EFFECT = ("Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout", "Identity")
# What is read below, and what does not change a trained layer's outputs from a state of zeros.
_UNDERSTOOD = re.compile(
    "units|use_bias|reset_after|go_backwards|time_major|cell|(recurrent_)?(activation|dropout)|name|trainable|dtype"
    r"|\w+_(initializer|regularizer|constraint)|unit_forget_bias|return_(sequences|state)|stateful|unroll|seed"
    r"|implementation|use_cudnn|zero_output_for_mask|(batch_)?input_(shape|dim|length)|enable_caching_device"
)


class Stop(NamedTuple):
    """A layer on the way from the model down to a recurrent one."""

    name: str
    key: str  # An archive files each layer under its class and a count.
    inner_names: list[str]  # of the layers in it, at any depth


Route = list[Stop]
Arrays = Callable[[Route], list[Any]]  # in Keras's order


def candidates(model: Any, version: str, arrays: Arrays, holder: str | None) -> list[Candidate]:
    """The model's recurrent layers. `holder` is the path of a recurrent array, if the file has any."""
    found = list(_candidates(model, [], functools.partial(_layer, version, arrays)))
    if found or not holder:
        return found
    own = [each["class_name"] for each in (model, *_descendants(model)) if not _is_kerass(each)]
    owner = f"the subclass {own[0]}" if own else "a wrapper or a subclass"
    raise WeightsError(
        f"its recurrent layer ({holder}) is inside {owner}, whose equations the file does not have. "
        "Put the layer alone in a keras.Sequential, and save that"
    )


def _layers(model: Any) -> list[Any]:
    if model["class_name"] not in _MODELS:
        return []
    return model["config"] if isinstance(model["config"], list) else list(model["config"].get("layers", []))


def _descendants(model: Any) -> list[Any]:
    return [each for layer in _layers(model) for each in (layer, *_descendants(layer))]


def _is_kerass(layer: Any) -> bool:
    return bool(re.match(r"(tf_)?keras\b|tensorflow\b", layer.get("module", "keras") or ""))


def _candidates(
    model: Any, route: Route, read: Callable[[Kind, Any, Route], Recurrent]
) -> Iterator[Candidate]:
    counts: Counter[str] = Counter()
    passes_on: dict[str | None, tuple[str, bool] | None] = {}  # a candidate, and whether it is time-major
    previous = None
    for layer in _layers(model):
        name, kind_of_layer = layer["config"].get("name", ""), layer["class_name"]
        key = kind_of_layer.lower() + (f"_{counts[kind_of_layer]}" if counts[kind_of_layer] else "")
        counts[kind_of_layer] += 1
        names = [each["config"].get("name", "") for each in _descendants(layer)]
        own_route = [*route, Stop(name, key, names)]
        source = passes_on.get(previous if model["class_name"] == "Sequential" else _inbound(layer))
        previous = name
        inner = layer["config"]["layer"] if kind_of_layer == "Bidirectional" else layer
        if kind_of_layer in _MODELS:
            yield from _candidates(layer, own_route, read)
        elif kind_of_layer in _NO_EFFECT and _is_kerass(layer):
            passes_on[name] = source
        elif kind := _kind(inner):
            full_name = "/".join(each.name for each in own_route)
            is_time_major = bool(inner["config"].get("time_major"))
            passes_on[name] = (full_name, is_time_major) if len(layer.get("inbound_nodes", ())) <= 1 else None
            follows = source[0] if source and source[1] == is_time_major else None
            yield Candidate(full_name, kind, functools.partial(read, kind, layer, own_route), follows)


def _inbound(layer: Any) -> str | None:
    """The layer whose first output is this one's first input."""
    match layer.get("inbound_nodes"):
        case [{"args": [{"config": {"keras_history": [str(name), _, 0]}}, *_]}] | [
            [[str(name), _, 0, *_], *_]
        ]:
            return name
    return None


def _kind(layer: Any) -> Kind | None:
    settings = layer["config"]
    if layer["class_name"] == "RNN":
        return _kind(settings["cell"])
    if layer["class_name"] == "StackedRNNCells":
        return _kind(settings["cells"][0])
    found = _CLASS.fullmatch(layer["class_name"].rpartition(">")[2])
    return None if not found else "lstm" if found[2] == "LSTM" else "gru"


def _layer(version: str, arrays: Arrays, kind: Kind, layer: Any, route: Route) -> Recurrent:
    settings, halves = layer["config"], [layer]
    if layer["class_name"] == "Bidirectional":
        if settings["merge_mode"] != "concat":
            raise refuse(f"merge_mode={settings['merge_mode']!r}")
        halves = [settings["layer"], settings.get("backward_layer") or settings["layer"]]
    if halves[0]["config"].get("go_backwards"):
        raise refuse("go_backwards=True")
    cells = [half["config"].get("cell", half) for half in halves]
    for each in cells:
        if not (_CLASS.fullmatch(each["class_name"]) and _kind(each) == kind):
            raise refuse(each["class_name"])
    for each in (*halves, *cells):
        if not _is_kerass(each):
            raise refuse(
                f"a class that is not Keras's own ({each.get('registered_name') or each['class_name']})"
            )
        for name, value in each["config"].items():
            if value and not _UNDERSTOOD.fullmatch(name):
                raise refuse(f"the setting {name}={value!r}")
    stored, read = arrays(route), []
    counts = [2 + bool(each["config"].get("use_bias", True)) for each in cells]
    if len(stored) != sum(counts):
        raise WeightsError(f"the file has {len(stored)} arrays for it, where its settings need {sum(counts)}")
    for each, count in zip(cells, counts, strict=True):
        own, stored = stored[:count], stored[count:]
        read.append(
            _cudnn_cell(kind, *own)
            if "CuDNN" in each["class_name"]
            else _cell(kind, each["config"], version, *own)
        )
    given = f"the model gives {route[-1].name!r} an initial state; it is zero unless you pass `state`"
    return Recurrent(kind, (tuple(read),), (given,) * _has_initial_state(layer))


def _has_initial_state(layer: Any) -> bool:
    return any(
        len(call) > 1 if isinstance(call, list) else call["kwargs"].get("initial_state") or call["args"][1:]
        for call in layer.get("inbound_nodes", ())
    )


def _cell(kind: Kind, settings: Any, version: str, kernel: Any, recurrent: Any, biases: Any = None) -> Cell:
    gate, slope = settings["recurrent_activation"], None
    if gate == "hard_sigmoid" and version:
        slope = 0.2 if version.startswith(("1.", "2.")) else 1 / 6
    elif gate != "sigmoid":
        raise refuse(f"recurrent_activation={gate!r}")
    if settings["activation"] != "tanh":
        raise refuse(f"activation={settings['activation']!r}")
    bias, recurrent_bias, *_ = [None] * 2 if biases is None else [*np.atleast_2d(biases), None]
    return cell(
        GATES[kind], kernel, recurrent, bias, recurrent_bias, settings.get("reset_after", False), slope
    )


def _cudnn_cell(kind: Kind, kernel: Any, recurrent: Any, biases: Any) -> Cell:
    """A cuDNN cell: each gate's columns hold a row-major [units, inputs] matrix, and it has two biases."""

    def unpacked(array: Any) -> Any:
        return np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(array, len(GATES[kind]))])

    bias, recurrent_bias = np.split(biases, 2)
    return cell(GATES[kind], unpacked(kernel), unpacked(recurrent), bias, recurrent_bias, kind == "gru")
