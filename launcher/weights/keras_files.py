"""Where Keras's files keep each layer's arrays. Keras is not run, so no code in them is."""

import io
import json
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from launcher.weights import keras_layers
from launcher.weights.candidates import Candidate
from launcher.weights.keras_layers import Route
from launcher.weights.layout import WeightsError, parsing


def from_archive(path: Path) -> list[Candidate]:
    with parsing(), zipfile.ZipFile(path) as archive:
        model, metadata = (json.loads(archive.read(f"{name}.json")) for name in ("config", "metadata"))
        if "model.weights.npz" in archive.namelist():
            raise WeightsError("it was saved with weights_format='npz'; save it without that")
        file = h5py.File(io.BytesIO(archive.read("model.weights.h5")))

    def arrays(route: Route) -> list[Any]:
        if (layer := file.get("/".join(f"layers/{each.key}" for each in route))) is None:
            raise WeightsError("it is shared with another part of the model, which holds its arrays")
        halves = [layer[name] for name in ("forward_layer", "backward_layer") if name in layer] or [layer]
        return _read([half["cell/vars"][index] for half in halves for index in sorted(half["cell/vars"])])

    return keras_layers.candidates(
        model, metadata.get("keras_version", ""), arrays, _holder(file, r"cell(s/.*)?/vars/1")
    )


def from_h5(path: Path) -> list[Candidate]:
    with parsing():
        file = h5py.File(io.BytesIO(path.read_bytes()))
        model = json.loads(file.attrs.get("model_config", "null"))
    if not model:
        raise WeightsError(
            "it holds weights alone, and does not say which activations they are for. "
            "Load them into their model, and save that with model.save('model.keras')."
        )

    def arrays(route: Route) -> list[Any]:
        group = file["model_weights"][route[0].name]
        names = list(np.array(group.attrs["weight_names"]).astype(str))
        names = _of_nested_layer(names, route) if route[1:] else names
        # Frozen weights are listed last, whichever direction they are of.
        return _read([group[name] for name in sorted(names, key=lambda name: "/backward_" in f"/{name}")])

    version = str(np.array(file.attrs.get("keras_version", "")).astype(str))
    return keras_layers.candidates(model, version, arrays, _holder(file, "model_weights/.*recurrent_kernel"))


def _of_nested_layer(names: list[str], route: Route) -> list[str]:
    """A nested layer's arrays. They are in one list, under paths that may leave out some of the models."""
    by_scope: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        *folders, last = name.split("/")
        if route[-1].name in folders[-3:] and re.match("kernel|recurrent_kernel|bias", last):
            by_scope[tuple(folders[: len(folders) - folders[::-1].index(route[-1].name) - 1])].append(name)
    own = {each.name for each in route[:-1]}
    others = set(route[0].inner_names) - {each.name for each in route}
    scores = {scope: len(own.intersection(scope)) for scope in by_scope if others.isdisjoint(scope)}
    best = [scope for scope, score in scores.items() if score == max(scores.values())]
    if len(best) != 1 or len(by_scope) < route[0].inner_names.count(route[-1].name):
        raise WeightsError(
            "this file's names do not tell its arrays from another layer's. Save the model as .keras"
        )
    return by_scope[best[0]]


def _holder(file: Any, pattern: str) -> str | None:
    """The path of some recurrent layer's array."""
    with parsing():
        found: str | None = file.visit(lambda name: name if re.search(pattern, name) else None)
    return found


def _read(datasets: list[Any]) -> list[Any]:
    with parsing():
        return list(map(np.array, datasets))
