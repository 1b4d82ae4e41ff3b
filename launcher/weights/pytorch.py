"""PyTorch state dicts: gates i f g o or r z n, kernels transposed, two biases."""

import functools
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from launcher.weights.candidates import Candidate, refused
from launcher.weights.layout import GATES, Cell, Kind, Recurrent, WeightsError, cell, parsing, refuse

# Cells have no layer number, and exports to NumPy often shorten the first word.
_NAME = re.compile(r"(|.*[._/])(w|b)(?:eight|ias)?_(ih|hh|hr)(?:_l(\d+))?(_reverse)?")
_PART_OF_A_CELL = re.compile(r"norm|gamma|beta|peep|^[lb]n|_l\d|^(weight|bias)_|^[hc]_?0|init", re.IGNORECASE)
_MOST_NESTING = 20
Parts = dict[tuple[int, bool], dict[str, str]]  # names in the file, by layer and direction, then by role


def from_safetensors(path: Path) -> list[Candidate]:
    import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
    import safetensors

    with parsing():
        file: Any = safetensors.safe_open(path, "numpy")
    return _candidates(file.keys(), file.get_tensor)


def from_npz(path: Path) -> list[Candidate]:
    with parsing(), np.load(path, allow_pickle=False) as file:
        names, arrays = list(file), {name: file[name] for name in file if _NAME.fullmatch(name)}
    return _candidates(names, arrays.__getitem__)


def from_pickle(path: Path) -> list[Candidate]:
    import torch

    with parsing():
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if "TorchScript" in str(error):
                raise WeightsError("it is TorchScript, which holds code. Save its state_dict().") from None
            if unsafe := re.search(r"GLOBAL (\S+)", str(error)):
                raise WeightsError(
                    f"it holds pickled objects ({unsafe[1]}), which could run code. Save model.state_dict() "
                    "alone, and before any quantising."
                ) from None
            raise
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


def _candidates(names: Collection[str], read: Callable[[str], Any]) -> list[Candidate]:
    stacks: dict[str, Parts] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_NAME.fullmatch, names)):
        prefix, letter, role, layer, reverse = match.groups()
        stacks[prefix[:-1]][int(layer or 0), bool(reverse)][f"{letter}_{role}"] = match[0]
    found, others = [], [name for name in names if not _NAME.fullmatch(name)]
    for prefix, parts in stacks.items():
        first = parts[min(parts)]
        rows, units, *_ = [*np.shape(read(first["w_hh"]) if "w_hh" in first else 0), 0, 0]
        kind: Kind = "gru" if rows == 3 * units and "w_hr" not in first else "lstm"
        found.append(Candidate(prefix, kind, functools.partial(_stack, kind, parts, read, others)))
    hidden = (name for name in others if re.search(r"_all_weight_values|_packed_params|weight_hh", name))
    return found or [refused(name, "lstm", refuse("quantised or renamed weights")) for name in hidden][:1]


def _assumptions(parts: Parts, others: list[str]) -> Iterator[str]:
    """Yields what must be assumed, since a state dict has no equations. Refuses parts that PyTorch lacks."""
    match = _NAME.fullmatch(next(iter(parts[min(parts)].values())))
    assert match
    scope, is_cell = match[1], match[4] is None
    beside = [name for name in others if name.startswith(scope)]

    def is_part(name: str) -> bool:
        """Whether an array is part of the cell. Others may share a mere `enc_`, or be in sibling modules."""
        is_in_module = scope[-1:] in "./" and (is_cell or not re.search("[./]", name))
        return is_in_module or bool(_PART_OF_A_CELL.search(name))

    if foreign := [name for name in beside if is_part(name.removeprefix(scope))]:
        raise WeightsError(
            f"beside its weights it has {', '.join(foreign[:4])}, so it is not PyTorch's own LSTM or GRU. "
            "If those do not change its outputs, save it without them"
        )
    if is_cell or beside:
        apart = f", and to have nothing to do with {', '.join(beside[:4])}" if beside else ""
        yield f"a state dict has no equations, so {match[0]} is taken to be of a plain PyTorch cell{apart}"


def _stack(kind: Kind, parts: Parts, read: Callable[[str], Any], others: list[str]) -> Recurrent:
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
        if arrays["w_hh"].shape != (len(GATES[kind]) * (units := arrays["w_hh"].shape[1]), units):
            raise refuse(f"recurrent weights of the shape {arrays['w_hh'].shape}")
        kernels, biases = (arrays["w_ih"].T, arrays["w_hh"].T), (arrays.get("b_ih"), arrays.get("b_hh"))
        return cell("ifgo" if kind == "lstm" else "rzn", *kernels, *biases, reset_after=kind == "gru")

    count = max(parts)[0] + 1
    layers = tuple(tuple(one(layer, reverse) for reverse in directions) for layer in range(count))
    return Recurrent(kind, layers, tuple(_assumptions(parts, others)))
