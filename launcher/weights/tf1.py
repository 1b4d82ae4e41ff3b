"""TF1 checkpoints of BasicLSTMCell, LSTMCell, LSTMBlockCell (gates i g f o) and GRUCell (r z n)."""

import functools
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from launcher.weights import tf1_cells
from launcher.weights.candidates import Candidate, refused
from launcher.weights.layout import Cell, Kind, Recurrent, WeightsError, cell, parsing, refuse
from launcher.weights.tf1_cells import Step
from launcher.weights.tf1_graph import Graph

_KERNEL = re.compile(r"(.*?)(/gates)?/(?:kernel|weights)")
_STRUCTURE = re.compile(r"(^|/)(multi_rnn_cell|cell_\d+|fw|bw)(?=/)")
_VARIANTS = {
    "w_f_diag": "peepholes",
    "projection/": "projections",
    "recurrent_kernel": "a Keras layer, whose activations a checkpoint does not record",
    "candidate/hidden_projection/": "cuDNN's form of a GRU",
    "input/gamma": "layer normalisation",
}
_ELSEWHERE = {
    r"recurrent_kernel": _VARIANTS["recurrent_kernel"],
    r"opaque_kernel": "cuDNN's packed weights",
    r"w_ru$": "a GRUBlockCell",
}
Scopes = dict[tuple[int, bool], str]  # by layer and direction


def candidates(path: str, forget_bias: float | None) -> list[Candidate]:
    checkpoint = _Checkpoint(path, forget_bias)
    stacks: dict[tuple[str, Kind], Scopes] = defaultdict(dict)
    guessed = set()
    for match in filter(None, map(_KERNEL.fullmatch, sorted(checkpoint.shapes))):
        scope, name = match[1], _STRUCTURE.sub("", match[1]).lstrip("/")
        kind: Kind = "gru" if match[2] else "lstm"
        is_named = kind == "gru" or "lstm" in scope.rpartition("/")[2].lower()
        if is_named or checkpoint.may_be_lstm(scope):
            layer = int(next(iter(re.findall(r"(?:^|/)cell_(\d+)/", scope)), 0))
            stacks[name, kind][layer, "bw" in scope.split("/")] = scope
            guessed |= set() if is_named or checkpoint.is_used(scope) else {name}
    found = [
        Candidate(name, kind, functools.partial(checkpoint.stack, kind, scopes), is_guess=name in guessed)
        for (name, kind), scopes in stacks.items()
    ]
    others = (
        (name, what)
        for name in sorted(checkpoint.shapes)
        for sign, what in _ELSEWHERE.items()
        if re.search(sign, name)
    )
    if all(each.is_guess for each in found) and (other := next(others, None)):
        return [refused(other[0], "gru" if "gru" in other[0] else "lstm", refuse(other[1]))]
    return found


class _Checkpoint:
    def __init__(self, path: str, forget_bias: float | None) -> None:
        import tensorflow as tf

        self._path = tf.train.latest_checkpoint(path) if Path(path).is_dir() else path
        if not self._path:
            raise WeightsError("this folder has no file `checkpoint`; name a checkpoint's .index file")
        meta, self._forget_bias = Path(f"{self._path}.meta"), forget_bias
        with parsing():
            self._reader = tf.train.load_checkpoint(self._path)
            self.shapes: dict[str, list[int]] = self._reader.get_variable_to_shape_map()
            saved = tf.compat.v1.MetaGraphDef.FromString(meta.read_bytes() if meta.exists() else b"")
        self._graph = Graph(saved)

    def is_used(self, scope: str) -> bool:
        return bool(tf1_cells.products(self._graph, self._names(scope)[0]))

    def may_be_lstm(self, scope: str) -> bool:
        if products := tf1_cells.products(self._graph, self._names(scope)[0]):
            return any(tf1_cells.splits_in_four(self._graph, each) for each in products)
        return self._has_gates(scope, 4)

    def stack(self, kind: Kind, scopes: Scopes) -> Recurrent:
        count, directions = max(scopes)[0] + 1, sorted({reverse for _, reverse in scopes})
        if len(scopes) != count * len(directions) or directions[0]:
            raise WeightsError("some of its layers or directions are missing, or are cells of another kind")
        if count > 1 and len(directions) > 1 and re.search(r"(^|/)fw/(.*/)?cell_0/", scopes[0, False]):
            raise refuse("two separate stacks, one for each direction")
        steps = {place: self._steps(kind, scope) for place, scope in scopes.items()}
        assumed: list[str] = []
        for (layer, reverse), own in steps.items():
            below, above = (steps.get((layer + offset, reverse), []) for offset in (-1, 1))
            for step in own:
                assumed += tf1_cells.check_surroundings(self._graph, step, below, above)
        if not all(steps.values()):
            bias = "" if kind == "gru" else f", with a forget bias of {self._bias(scopes[0, False], []):g}"
            assumed.append(
                f"no .meta graph shows its cells, so they are taken to be plain ones with tanh{bias}"
            )
        layers = (
            tuple(self._cell(kind, scopes[layer, each], steps[layer, each]) for each in directions)
            for layer in range(count)
        )
        return Recurrent(kind, tuple(layers), tuple(dict.fromkeys(assumed)))

    def _steps(self, kind: Kind, scope: str) -> list[Step]:
        """Each use of the cell in the graph."""
        for part, variant in _VARIANTS.items():
            if any(name.startswith(f"{scope}/{part}") for name in self.shapes):
                raise refuse(variant)
        parts = self._parts(kind, scope)
        if not (
            self._has_gates(parts[0], 4 if kind == "lstm" else 2)
            and set(self._names(parts[-1])) <= set(self.shapes)
        ):
            raise WeightsError(f"its variables do not have the names and shapes of a TF1 {kind.upper()} cell")
        kernel, bias = self._names(parts[0])
        if not (products := tf1_cells.products(self._graph, kernel)):
            # An optimiser's slots are named below their variable.
            known = tuple(f"{name}/" for part in parts for name in self._names(part))
            for name in self.shapes:
                if name.startswith(f"{scope}/") and not f"{name}/".startswith(known):
                    raise refuse(f"a variable that no plain cell has ({name})")
        if kind == "lstm":
            return [tf1_cells.lstm_step(self._graph, each, bias) for each in products]
        return [tf1_cells.gru_step(self._graph, each, bias, self._names(parts[1])) for each in products]

    def _cell(self, kind: Kind, scope: str, steps: list[Step]) -> Cell:
        with parsing():
            pairs = [
                list(map(self._reader.get_tensor, self._names(part))) for part in self._parts(kind, scope)
            ]
        kernel, bias = (np.concatenate(arrays, axis=-1) for arrays in zip(*pairs, strict=True))
        order = "rzn" if kind == "gru" else "igfo"
        units = len(bias) // len(order)
        if kind == "lstm":
            bias[2 * units : 3 * units] += self._bias(scope, steps)
        return cell(order, kernel[:-units], kernel[-units:], bias)

    def _bias(self, scope: str, steps: list[Step]) -> float:
        """The forget bias, which is added at run time."""
        if self._forget_bias is not None:
            return self._forget_bias
        if len(found := {step.forget_bias for step in steps}) > 1:
            raise WeightsError(f"its graph has several forget biases, {sorted(found)}; pass forget_bias")
        return found.pop() if found else 0.0 if "cudnn_compatible" in scope else 1.0

    def _has_gates(self, scope: str, gates: int) -> bool:
        match [self.shapes.get(name) for name in self._names(scope)]:
            case [[rows, width], [bias]]:
                return width == bias and not width % gates and rows > width // gates
        return False

    def _parts(self, kind: Kind, scope: str) -> list[str]:
        return [f"{scope}/gates", f"{scope}/candidate"] if kind == "gru" else [scope]

    def _names(self, scope: str) -> list[str]:
        names = ("kernel", "bias") if f"{scope}/kernel" in self.shapes else ("weights", "biases")
        return [f"{scope}/{name}" for name in names]
