"""ONNX's LSTM (gates i o f g) and GRU (z r n) nodes."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from launcher.weights.candidates import Candidate
from launcher.weights.layout import Kind, Recurrent, WeightsError, cell, refuse

_KINDS: dict[str, Kind] = {"LSTM": "lstm", "GRU": "gru"}
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_SWAP_DIRECTION_AND_BATCH, _SWAP_TIME_AND_BATCH = [0, 2, 1, 3], [1, 0, 2]


def candidates(path: Path) -> list[Candidate]:
    import onnx

    model = onnx.load(path)
    if not model.opset_import:  # It is stored last.
        raise WeightsError("it names no opset; it is truncated, or not an ONNX model")
    graph = _Graph(model)
    return [
        Candidate(_name(node), _KINDS[node.op_type], functools.partial(graph.layer, node), graph.feeder(node))
        for node in model.graph.node
        if node.op_type in _KINDS
    ]


class _Graph:
    def __init__(self, model: Any) -> None:
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}

    def layer(self, node: Any) -> Recurrent:
        settings = _settings(node)
        _, *names = [*node.input, *[""] * 8][:8]
        kernels, recurrents, biases, _, *initial, peepholes = map(self._constant, names)
        if any(
            name and value is None for name, value in zip(names, (kernels, recurrents, biases), strict=False)
        ):
            raise WeightsError("its weights are inputs of the model, not stored in it")
        activations = [name.decode().lower() for name in settings.get("activations", [])]
        variants = {
            "peepholes": names[-1] and (peepholes is None or np.any(peepholes)),
            f"the activations {', '.join(activations)}": activations
            not in ([], _ACTIVATIONS[node.op_type] * len(kernels)),
            "clipping (clip)": "clip" in settings,
            "coupled input and forget gates (input_forget)": settings.get("input_forget"),
            "a reverse direction alone": settings.get("direction") == b"reverse",
            "a stored initial state": any(np.any(state) for state in initial if state is not None),
        }
        for variant in filter(variants.get, variants):
            raise refuse(variant)
        order, reset_after = (
            "iofg" if node.op_type == "LSTM" else "zrn",
            bool(settings.get("linear_before_reset")),
        )
        pairs = [(None, None)] * len(kernels) if biases is None else [np.split(bias, 2) for bias in biases]
        cells = (
            cell(order, kernel.T, recurrent.T, pair[0], pair[1], reset_after)
            for kernel, recurrent, pair in zip(kernels, recurrents, pairs, strict=True)
        )
        return Recurrent(_KINDS[node.op_type], (tuple(cells),))

    def feeder(self, node: Any) -> str | None:
        """The layer below, if nothing but the folding of its directions into features comes between."""
        between: list[Any] = []
        name = node.input[0]
        while (maker := self._makers.get(name)) and maker.op_type not in _KINDS and maker.input:
            step = _settings(maker).get("perm", maker.op_type)
            if step == _SWAP_TIME_AND_BATCH and between[-1:] == [step]:
                between.pop()
            elif step not in ("Identity", "Dropout"):
                between.append(step)
            name = maker.input[0]
        is_stacked = between in (["Squeeze"], ["Reshape", _SWAP_DIRECTION_AND_BATCH])
        if not (maker and maker.op_type in _KINDS and name == maker.output[0] and is_stacked):
            return None
        return None if _settings(maker).get("layout") or _settings(node).get("layout") else _name(maker)

    def _constant(self, name: str) -> Any:
        """None unless it follows from stored values. Exporters often reorder the gates with ops."""
        from onnx import numpy_helper
        from onnx.reference import ReferenceEvaluator

        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        if not name or (node := self._makers.get(name)) is None or node.op_type in _KINDS:
            return None
        if node.op_type == "Expand":  # A stored state, spread over a batch of any size.
            return self._constant(node.input[0])
        inputs = {}
        for each in filter(None, node.input):
            if (value := self._constant(each)) is None:
                return None
            inputs[each] = value
        results: Any = ReferenceEvaluator(node, opsets=self._opsets).run(None, inputs)
        return results[list(node.output).index(name)]


def _settings(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}


def _name(node: Any) -> str:
    return str(node.name or next(filter(None, node.output)))
