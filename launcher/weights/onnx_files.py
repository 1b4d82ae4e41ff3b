"""ONNX's LSTM (gates i o f g) and GRU (z r n) nodes, with every attribute and input accounted for."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from launcher.weights.candidates import Candidate, refused
from launcher.weights.layout import Kind, Recurrent, WeightsError, cell, parsing, refuse
from launcher.weights.onnx_graph import RESHAPING, Graph, settings

_KINDS: dict[str, Kind] = {"LSTM": "lstm", "GRU": "gru"}
_UNDERSTOOD = {"hidden_size", "direction", "layout", "linear_before_reset", "output_sequence"}
_UNDERSTOOD |= {"activations", "activation_alpha", "activation_beta"}
_VARIANTS = {"clip": "clipping (clip)", "input_forget": "coupled input and forget gates (input_forget)"}
_SOME_SIZES = 3, 2  # of time and batch, where the file leaves them open
Sizes = list[int | str]


def candidates(path: Path) -> list[Candidate]:
    with parsing():
        model = onnx.load(path, load_external_data=False)
    if not model.opset_import:  # It is stored last.
        raise WeightsError("it names no opset; it is truncated, or not an ONNX model")
    with contextlib.suppress(Exception):  # These refuse models that runtimes accept, and only add detail.
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        model = onnx.shape_inference.infer_shapes(model)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise WeightsError(
            f"its weights are in another file, which must be whole and beside it: {error}"
        ) from None
    nodes = list(Graph(model.graph, {each.domain: each.version for each in model.opset_import}).nodes())
    found, sizes = [], dict[str, Sizes]()
    for graph, node in nodes:
        if node.op_type in _KINDS and node.domain in ("", "ai.onnx"):
            feeder = _feeder(graph, node, sizes)
            found.append(
                Candidate(_name(node), _KINDS[node.op_type], functools.partial(_layer, graph, node), feeder)
            )
        elif kind := re.search("LSTM|GRU", node.op_type):
            what = "quantised weights" if "Quant" in node.op_type else "an op that is not ONNX's own"
            found.append(refused(_name(node), _KINDS[kind[0]], refuse(f"{what} ({node.op_type})")))
    if not found and {"Sigmoid", "Tanh", "Mul"} <= {node.op_type for _, node in nodes}:
        raise WeightsError(
            "it has no LSTM or GRU node. If its Sigmoid and Tanh ops are a cell that was written out, "
            "load the weights from the framework's own file"
        )
    return found


def _layer(graph: Graph, node: Any) -> Recurrent:
    given = settings(node)
    _, *names = [*node.input, *[""] * 8][:8]
    kernels, recurrents, biases = (graph.value(name, {}) if name else None for name in names[:3])
    if kernels is None or recurrents is None or (names[2] and biases is None):
        raise WeightsError("its weights are inputs of the model, or are computed from them")
    for name, value in given.items():
        if name not in _UNDERSTOOD and (value or name == "clip"):
            raise refuse(_VARIANTS.get(name, f"the attribute {name}"))
    states = {origin for name in filter(None, names[4:6]) for origin in graph.origins(name)}
    lengths = graph.value(names[3], {}) if names[3] else None
    variants = {
        "peepholes": names[6] and graph.origins(names[6]) != {"zeros"},
        "a reverse direction alone": given.get("direction") == b"reverse",
        "a stored or learned initial state": "stored" in states,
        "stored lengths of sequences": lengths is not None and np.ptp(lengths),
    }
    for variant in filter(variants.get, variants):
        raise refuse(variant)
    order, reset_after = "iofg" if node.op_type == "LSTM" else "zrn", bool(given.get("linear_before_reset"))
    pairs = [(None, None)] * len(kernels) if biases is None else [np.split(bias, 2) for bias in biases]
    slope = _hard_slope(node, len(kernels))
    cells = (
        cell(order, kernel.T, recurrent.T, pair[0], pair[1], reset_after, slope)
        for kernel, recurrent, pair in zip(kernels, recurrents, pairs, strict=True)
    )
    computed = f"the model computes the initial state of {_name(node)!r}; it is zero unless you pass `state`"
    return Recurrent(_KINDS[node.op_type], (tuple(cells),), (computed,) * ("computed" in states))


def _hard_slope(node: Any, directions: int) -> float | None:
    given, rest = settings(node), ["tanh"] * (2 if node.op_type == "LSTM" else 1)
    activations = [name.decode().lower() for name in given.get("activations", [])]
    if activations in ([], ["sigmoid", *rest] * directions):
        return None
    alphas, betas = set(given.get("activation_alpha", [0.2])), set(given.get("activation_beta", [0.5]))
    if activations == ["hardsigmoid", *rest] * directions and len(alphas) == 1 and betas == {0.5}:
        return float(alphas.pop())
    raise refuse(f"the activations {', '.join(activations)}")


def _feeder(graph: Graph, node: Any, sizes: dict[str, Sizes]) -> str | None:
    """The layer below, if the ops between them are seen to only put its directions side by side."""
    own = sizes[_name(node)] = _time_first(node, graph.dimensions(node.input[0])[:2] or ["", ""])
    name = node.input[0]
    while (below := graph.maker(name)) and below.op_type in RESHAPING:
        name = below.input[0]
    if not (below and below.op_type in _KINDS and name == below.output[0] and _name(below) in sizes):
        return None
    named = [
        one if isinstance(one, int) or not isinstance(other, int) else other
        for one, other in zip(sizes[_name(below)], own, strict=True)
    ]
    steps, batch = (
        size if isinstance(size, int) else some for size, some in zip(named, _SOME_SIZES, strict=True)
    )
    if (recurrents := graph.value(below.input[2], {})) is None:
        return None
    directions, _, units = recurrents.shape
    wanted: Any = np.arange(steps * batch * directions * units).reshape(steps, batch, directions, units)
    made = wanted.swapaxes(0, 1) if settings(below).get("layout") else wanted.swapaxes(1, 2)
    found = graph.value(node.input[0], {name: made}, dict(zip(named, (steps, batch), strict=True)))
    wanted = wanted.reshape(steps, batch, -1)
    if not np.array_equal(found, wanted.swapaxes(0, 1) if settings(node).get("layout") else wanted):
        return None
    sizes[_name(node)] = named
    return _name(below)


def _time_first(node: Any, sizes: Sizes) -> Sizes:
    return sizes[::-1] if settings(node).get("layout") else sizes


def _name(node: Any) -> str:
    return str(node.name or next(filter(None, node.output)))
