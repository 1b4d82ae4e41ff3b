"""A stack as the state dict of PyTorch's LSTM or GRU."""

import os
from typing import Any

import numpy as np

from launcher.weights.layout import GATES, Recurrent, WeightsError


def save(stack: Any, path: str | os.PathLike[str], prefix: str = "", *, session: Any = None) -> None:
    """Write safetensors for `torch.nn.LSTM` or `GRU`. Raises WeightsError for what those cannot hold.

    `stack` is from `launcher.recurrent`, `launcher.layers` or `load`. One in a graph needs its `session`.
    """
    if not hasattr(stack, "to_weights") and not isinstance(stack, Recurrent):
        raise WeightsError(f"save(stack, path) needs an LSTM or a GRU first, not {type(stack).__name__}")
    if not os.fspath(path).endswith(".safetensors"):
        raise WeightsError(f"{path}: the name must end in .safetensors")
    try:
        import safetensors.numpy
    except ModuleNotFoundError:
        raise WeightsError("saving needs safetensors: pip install 'tf-launch[weights]'") from None
    weights = stack if isinstance(stack, Recurrent) else stack.to_weights(session)
    lead = f"{prefix.rstrip('.')}." if prefix else ""
    data = safetensors.numpy.save({lead + name: array for name, array in _state_dict(weights).items()})
    # Written under another name first, so that a failure never destroys an earlier file.
    partial = f"{os.fspath(path)}.{os.urandom(4).hex()}.partial"
    with open(partial, "xb") as file:
        file.write(data)
    os.replace(partial, path)


def _state_dict(weights: Recurrent) -> dict[str, Any]:
    cells = [cell for layer in weights.layers for cell in layer]
    shapes = {(len(layer), cell.units) for layer in weights.layers for cell in layer}
    resets_before = weights.kind == "gru" and any(cell.recurrent_bias is None for cell in cells)
    lacks = {
        "layers of different sizes or directions": len(shapes) > 1,
        "hard_sigmoid gates": any(cell.hard_slope for cell in cells),
        "a GRU that resets before its matmul": resets_before,
    }
    for what in filter(lacks.get, lacks):
        raise WeightsError(f"PyTorch's {weights.kind.upper()} cannot have {what}")
    ours, theirs, state = GATES[weights.kind], "ifgo" if weights.kind == "lstm" else "rzn", {}
    for number, layer in enumerate(weights.layers):
        for reverse, cell in enumerate(layer):
            second = np.zeros_like(cell.bias) if cell.recurrent_bias is None else cell.recurrent_bias
            roles = {
                "weight_ih": cell.kernel,
                "weight_hh": cell.recurrent_kernel,
                "bias_ih": cell.bias,
                "bias_hh": second,
            }
            for role, array in roles.items():
                gates = np.split(array.T, len(ours))
                state[f"{role}_l{number}{'_reverse' * reverse}"] = np.ascontiguousarray(
                    np.concatenate([gates[ours.index(gate)] for gate in theirs])
                )
    return state
