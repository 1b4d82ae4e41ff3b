"""PyTorch state dicts: gates i f g o or r z n, kernels transposed, two biases."""

import functools
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from launcher.weights.candidates import Candidate
from launcher.weights.layout import Cell, Kind, Recurrent, WeightsError, cell, refuse

# Cells have no layer number, and exports to NumPy often shorten the first word.
_NAME = re.compile(r"(|.*[._/])(w|b)(?:eight|ias)?_(ih|hh|hr)(?:_l(\d+))?(_reverse)?")
_MOST_NESTING = 20
Parts = dict[tuple[int, bool], dict[str, str]]  # names in the file, by layer and direction, then by role


def from_safetensors(path: Path) -> list[Candidate]:
    import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
    import safetensors

    file: Any = safetensors.safe_open(path, "numpy")
    return _candidates(file.keys(), file.get_tensor)


def from_npz(path: Path) -> list[Candidate]:
    with np.load(path, allow_pickle=False) as file:
        arrays = {name: file[name] for name in file if _NAME.fullmatch(name)}
    return _candidates(arrays, arrays.__getitem__)


def from_pickle(path: Path) -> list[Candidate]:
    import torch

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise WeightsError(
            "it is damaged, or holds pickled objects, which could run code. Save model.state_dict() alone."
        ) from None
    tensors = {name: value for name, value in _flattened(stored, "", 0) if isinstance(value, torch.Tensor)}

    def read(name: str) -> Any:
        tensor = tensors[name].detach()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    return _candidates(tensors, read)


def _flattened(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _MOST_NESTING:
        raise WeightsError(f"it nests over {_MOST_NESTING} deep")
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(inner, f"{name}.{key}" if name else str(key), depth + 1)
    else:
        yield name, value


def _candidates(names: Iterable[str], read: Callable[[str], Any]) -> list[Candidate]:
    stacks: dict[str, Parts] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_NAME.fullmatch, names)):
        prefix, letter, role, layer, reverse = match.groups()
        stacks[prefix[:-1]][int(layer or 0), bool(reverse)][f"{letter}_{role}"] = match[0]
    found = []
    for prefix, parts in stacks.items():
        first = parts[min(parts)]
        rows, units = read(first["w_hh"]).shape if "w_hh" in first else (0, 0)
        kind: Kind = "gru" if rows == 3 * units and "w_hr" not in first else "lstm"
        found.append(Candidate(prefix, kind, functools.partial(_stack, kind, parts, read)))
    return found


def _stack(kind: Kind, parts: Parts, read: Callable[[str], Any]) -> Recurrent:
    directions = (False, True) if any(reverse for _, reverse in parts) else (False,)
    has_bias = any(role.startswith("b") for roles in parts.values() for role in roles)

    def one(layer: int, reverse: bool) -> Cell:
        arrays = {role: read(name) for role, name in parts.get((layer, reverse), {}).items()}
        if "w_hr" in arrays:
            raise refuse("projections (proj_size)")
        for role in ("w_ih", "w_hh", *("b_ih", "b_hh") * has_bias):
            if role not in arrays:
                name = (
                    role.replace("w_", "weight_").replace("b_", "bias_") + f"_l{layer}" + "_reverse" * reverse
                )
                raise WeightsError(
                    f"{name} is missing; if it was pruned or normalised, undo that before saving"
                )
        if arrays["w_hh"].shape[0] == arrays["w_hh"].shape[1]:
            raise refuse("a plain RNN, with no gates")
        kernels, biases = (arrays["w_ih"].T, arrays["w_hh"].T), (arrays.get("b_ih"), arrays.get("b_hh"))
        return cell("ifgo" if kind == "lstm" else "rzn", *kernels, *biases, reset_after=kind == "gru")

    count = max(parts)[0] + 1
    return Recurrent(
        kind, tuple(tuple(one(layer, reverse) for reverse in directions) for layer in range(count))
    )
