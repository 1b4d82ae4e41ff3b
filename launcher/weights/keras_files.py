"""Keras models, read from their configuration and their arrays. Keras is not run, so no code in them is."""

import functools
import io
import json
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from launcher.weights.candidates import Candidate
from launcher.weights.layout import GATES, Cell, Kind, Recurrent, WeightsError, cell, refuse

_KINDS: dict[str, Kind] = {"LSTM": "lstm", "LSTMCell": "lstm", "GRU": "gru", "GRUCell": "gru"}
_MODELS = ("Sequential", "Functional", "Model")
_NO_EFFECT = ("Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout", "Identity")
# A layer's arrays in Keras's order, given the layers from the model down to it: each name, and its key.
Arrays = Callable[[list[tuple[str, str]]], list[Any]]


def from_archive(path: Path) -> list[Candidate]:
    import h5py

    with zipfile.ZipFile(path) as archive:
        model = json.loads(archive.read("config.json"))
        file = h5py.File(io.BytesIO(archive.read("model.weights.h5")))

    def arrays(route: list[tuple[str, str]]) -> list[Any]:
        layer = file["/".join(f"layers/{key}" for _, key in route)]
        halves = [layer[name] for name in ("forward_layer", "backward_layer") if name in layer] or [layer]
        return [np.array(half["cell/vars"][index]) for half in halves for index in sorted(half["cell/vars"])]

    return list(_candidates(model, [], arrays))


def from_h5(path: Path) -> list[Candidate]:
    import h5py

    file = h5py.File(io.BytesIO(path.read_bytes()))
    if "model_config" not in file.attrs:
        raise WeightsError(
            "it holds weights alone, and does not say which activations they are for. "
            "Load them into their model, and save that with model.save('model.keras')."
        )

    def arrays(route: list[tuple[str, str]]) -> list[Any]:
        group = file["model_weights"][route[0][0]]
        names = np.array(group.attrs["weight_names"]).astype(str)
        return [np.array(group[name]) for name in names if len(route) == 1 or route[-1][0] in name.split("/")]

    return list(_candidates(json.loads(file.attrs["model_config"]), [], arrays))


def _candidates(model: Any, route: list[tuple[str, str]], arrays: Arrays) -> Iterator[Candidate]:
    layers = model["config"] if isinstance(model["config"], list) else model["config"].get("layers", [])
    counts: Counter[str] = Counter()
    passes_on: dict[str | None, str | None] = {}
    previous = None
    for layer in layers:
        name, kind_of_layer = layer["config"].get("name", ""), layer["class_name"]
        # An archive files each layer under its class and a count, not under its name.
        key = kind_of_layer.lower() + (f"_{counts[kind_of_layer]}" if counts[kind_of_layer] else "")
        counts[kind_of_layer] += 1
        own_route = [*route, (name, key)]
        source = passes_on.get(previous if model["class_name"] == "Sequential" else _inbound(layer))
        previous = name
        inner = layer["config"]["layer"] if kind_of_layer == "Bidirectional" else layer
        if kind_of_layer in _MODELS:
            yield from _candidates(layer, own_route, arrays)
        elif kind_of_layer in _NO_EFFECT:
            passes_on[name] = source
        elif kind := _kind(inner):
            passes_on[name] = full_name = "/".join(name for name, _ in own_route)
            yield Candidate(
                full_name, kind, functools.partial(_layer, kind, layer, own_route, arrays), source
            )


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
    return _kind(settings["cells"][0]) if "cells" in settings else _KINDS.get(layer["class_name"])


def _layer(kind: Kind, layer: Any, route: list[tuple[str, str]], arrays: Arrays) -> Recurrent:
    settings, halves = layer["config"], [layer]
    if layer["class_name"] == "Bidirectional":
        if settings["merge_mode"] != "concat":
            raise refuse(f"merge_mode={settings['merge_mode']!r}")
        halves = [settings["layer"], settings.get("backward_layer") or settings["layer"]]
    if halves[0]["config"].get("go_backwards"):
        raise refuse("go_backwards=True")
    cells = [half["config"].get("cell", half) for half in halves]
    if other := next((each["class_name"] for each in cells if _KINDS.get(each["class_name"]) != kind), None):
        raise refuse(other)
    remaining = iter(arrays(route))
    return Recurrent(kind, (tuple(_cell(kind, each["config"], remaining) for each in cells),))


def _cell(kind: Kind, settings: Any, arrays: Iterator[Any]) -> Cell:
    for name, usual in (("activation", "tanh"), ("recurrent_activation", "sigmoid")):
        if settings[name] != usual:
            raise refuse(f"{name}={settings[name]!r}")
    kernel, recurrent = next(arrays), next(arrays)
    stored = list(np.atleast_2d(next(arrays))) if settings["use_bias"] else []
    bias, recurrent_bias, *_ = *stored, None, None
    return cell(GATES[kind], kernel, recurrent, bias, recurrent_bias, settings.get("reset_after", False))
