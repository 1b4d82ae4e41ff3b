"""TF1 checkpoints of BasicLSTMCell, LSTMCell, LSTMBlockCell (gates i g f o) and GRUCell (r z n)."""

import functools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from launcher.weights.candidates import Candidate
from launcher.weights.layout import Cell, Kind, Recurrent, WeightsError, cell, refuse

_LSTM = re.compile(r"((?:.*/)?[^/]*lstm[^/]*)/(?:kernel|weights)", re.IGNORECASE)
_GRU = re.compile(r"(.*)/gates/(?:kernel|weights)")
_STRUCTURE = re.compile(r"(^|/)(multi_rnn_cell|cell_\d+|fw|bw)(?=/)")
_VARIANTS = {
    "w_f_diag": "peepholes",
    "projection/": "projections",
    "recurrent_kernel": "a Keras layer, whose activations a checkpoint does not record",
    "candidate/hidden_projection/": "cuDNN's form of a GRU",
    "input/gamma": "layer normalisation",
}
_OTHER_ACTIVATIONS = {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softsign", "Softplus", "Minimum"}
Scopes = dict[tuple[int, bool], str]  # by layer and direction


def candidates(path: str, forget_bias: float | None) -> list[Candidate]:
    checkpoint = _Checkpoint(path, forget_bias)
    stacks: dict[tuple[str, Kind], Scopes] = defaultdict(dict)
    for name in sorted(checkpoint.names):
        if match := _GRU.fullmatch(name) or _LSTM.fullmatch(name):
            scope = match[1]
            kind: Kind = "gru" if match.re is _GRU else "lstm"
            layer = int(next(iter(re.findall(r"(?:^|/)cell_(\d+)/", scope)), 0))
            stacks[_STRUCTURE.sub("", scope).lstrip("/"), kind][layer, "bw" in scope.split("/")] = scope
    return [
        Candidate(name, kind, functools.partial(checkpoint.stack, kind, scopes))
        for (name, kind), scopes in stacks.items()
    ]


class _Checkpoint:
    def __init__(self, path: str, forget_bias: float | None) -> None:
        import tensorflow as tf

        self._path = tf.train.latest_checkpoint(path) if Path(path).is_dir() else path
        if not self._path:
            raise WeightsError("this folder has no file `checkpoint`; name a checkpoint's .index file")
        self._reader = tf.train.load_checkpoint(self._path)
        self._forget_bias = forget_bias
        self.names = set(self._reader.get_variable_to_shape_map())

    def stack(self, kind: Kind, scopes: Scopes) -> Recurrent:
        count, directions = max(scopes)[0] + 1, sorted({reverse for _, reverse in scopes})
        if len(scopes) != count * len(directions) or directions[0]:
            raise WeightsError("some of its layers or directions are missing, or are cells of another kind")
        if count > 1 and len(directions) > 1 and re.search(r"(^|/)fw/(.*/)?cell_0/", scopes[0, False]):
            raise refuse("two separate stacks, one for each direction")
        layers = (
            tuple(self._cell(kind, scopes[layer, each]) for each in directions) for layer in range(count)
        )
        return Recurrent(kind, tuple(layers))

    def _cell(self, kind: Kind, scope: str) -> Cell:
        for part, variant in _VARIANTS.items():
            if any(name.startswith(f"{scope}/{part}") for name in self.names):
                raise refuse(variant)
        nodes = self._nodes(scope)
        for node in nodes.values():
            if node.op in _OTHER_ACTIVATIONS:
                raise refuse("clipping (cell_clip)" if node.op == "Minimum" else f"the activation {node.op}")
            if "cell_clip" in node.attr and node.attr["cell_clip"].f > 0:
                raise refuse("clipping (cell_clip)")
        parts = (
            [self._pair(f"{scope}/{part}") for part in ("gates", "candidate")]
            if kind == "gru"
            else [self._pair(scope)]
        )
        kernel, bias = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
        order = "rzn" if kind == "gru" else "igfo"
        units = len(bias) // len(order)
        if kind == "lstm":
            bias[2 * units : 3 * units] += self._forget_bias_of(scope, nodes)
        return cell(order, kernel[:-units], kernel[-units:], bias)

    def _pair(self, scope: str) -> list[Any]:
        names = ("kernel", "bias") if f"{scope}/kernel" in self.names else ("weights", "biases")
        return [self._reader.get_tensor(f"{scope}/{name}") for name in names]

    def _forget_bias_of(self, scope: str, nodes: dict[str, Any]) -> float:
        """It is added at run time: to the one gate that gets a constant before its sigmoid."""
        import tensorflow as tf

        if self._forget_bias is not None:
            return self._forget_bias

        def sources(node: Any) -> list[Any]:
            return [nodes[name] for name in (each.partition(":")[0] for each in node.input) if name in nodes]

        sums = [
            each
            for node in nodes.values()
            if node.op == "Sigmoid"
            for each in sources(node)
            if "Add" in each.op
        ]
        found = {
            float(tf.make_ndarray(each.attr["value"].tensor))
            for node in sums
            for each in sources(node)
            if each.op == "Const"
        }
        found |= {node.attr["forget_bias"].f for node in nodes.values() if "forget_bias" in node.attr}
        if len(found) > 1:
            raise WeightsError(f"its graph has several forget biases, {sorted(found)}; pass forget_bias")
        return found.pop() if found else 0.0 if "cudnn_compatible" in scope else 1.0

    def _nodes(self, scope: str) -> dict[str, Any]:
        """The ops of a cell, if its graph was saved. Their names have a loop's scopes among the cell's."""
        parts = map(re.escape, scope.split("/"))
        own = re.compile(r"(_\d+)?/(.*/)?".join(parts) + r"(_\d+)?/")
        nodes = {
            node.name: node for node in self._graph if own.search(node.name) and "gradients" not in node.name
        }
        # A loop's body may be a function, in which the outer scopes are gone.
        last = re.compile(rf"(^|/){re.escape(scope.rpartition('/')[2])}(_\d+)?/")
        return (
            nodes
            if any(node.op in ("Sigmoid", "LSTMBlockCell", "BlockLSTM") for node in nodes.values())
            else {
                node.name: node
                for node in self._graph
                if last.search(node.name) and "gradients" not in node.name
            }
        )

    @functools.cached_property
    def _graph(self) -> list[Any]:
        import tensorflow as tf

        if not (path := Path(f"{self._path}.meta")).exists():
            return []
        graph = tf.compat.v1.MetaGraphDef.FromString(path.read_bytes()).graph_def
        return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
