"""The one layout, which is Keras's: gates i f g o for an LSTM, and z r n for a GRU."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Kind = Literal["lstm", "gru"]
GATES: dict[Kind, str] = {"lstm": "ifgo", "gru": "zrn"}


class WeightsError(ValueError):
    """The file cannot be read, or holds something that cannot be reproduced exactly."""


@dataclass(frozen=True, eq=False)
class Cell:
    """One direction of one layer."""

    kernel: Array  # [inputs, gates * units]
    recurrent_kernel: Array  # [units, gates * units]
    bias: Array  # [gates * units]
    recurrent_bias: Array | None = None  # only for a GRU that resets after its matmul
    hard_slope: float | None = None  # Its gates are clip(slope * x + 0.5, 0, 1), and not the sigmoid.

    @property
    def units(self) -> int:
        return int(self.recurrent_kernel.shape[0])


@dataclass(frozen=True, eq=False)
class Recurrent:
    """A stack. Each layer has one cell, or a forward and a backward one whose outputs are joined."""

    kind: Kind
    layers: tuple[tuple[Cell, ...], ...]
    assumed: tuple[str, ...] = ()  # what the file could not tell

    def __post_init__(self) -> None:
        inputs = self.input_size
        for number, layer in enumerate(self.layers):
            for cell in layer:
                width = len(GATES[self.kind]) * cell.units
                found = cell.kernel.shape, cell.recurrent_kernel.shape, cell.bias.shape
                if found != (wanted := ((inputs, width), (cell.units, width), (width,))):
                    raise WeightsError(f"layer {number} has the shapes {found}, where a stack needs {wanted}")
            inputs = sum(cell.units for cell in layer)

    @property
    def input_size(self) -> int:
        return int(self.layers[0][0].kernel.shape[0])


@dataclass(frozen=True, eq=False)
class Linear:
    """A convolution, with kernel [height, width, in, out], or an inner product, with kernel [in, out]."""

    kernel: Array
    bias: Array
    strides: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()  # zeros on each side
    dilations: tuple[int, ...] = ()


def cell(
    order: str,
    kernel: Any,
    recurrent: Any,
    bias: Any = None,
    recurrent_bias: Any = None,
    reset_after: bool = False,
    hard_slope: float | None = None,
) -> Cell:
    """A Cell from kernels of [inputs, gates * units] with gates in `order`. A missing bias is zero."""
    ours = GATES["lstm" if len(order) == 4 else "gru"]

    def reordered(array: Any) -> Array:
        array = np.zeros(np.shape(kernel)[-1], np.float32) if array is None else np.asarray(array)
        if array.dtype.kind in "iub":
            raise WeightsError("it is quantised, which cannot be reproduced exactly")
        gates = np.split(array.astype(np.float32), len(order), axis=-1)
        return np.concatenate([gates[order.index(gate)] for gate in ours], axis=-1)

    bias, recurrent_bias = reordered(bias), reordered(recurrent_bias)
    if reset_after:
        return Cell(reordered(kernel), reordered(recurrent), bias, recurrent_bias, hard_slope)
    return Cell(reordered(kernel), reordered(recurrent), bias + recurrent_bias, None, hard_slope)


def refuse(variant: str) -> WeightsError:
    return WeightsError(f"it has {variant}, which cannot be reproduced exactly")


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Turns any error into a WeightsError. Wrap only a library's parsing: each has its own errors."""
    try:
        yield
    except (WeightsError, FileNotFoundError, PermissionError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise WeightsError(
            f"the file is truncated or damaged, or of another format: {first_line(error)}"
        ) from error


def first_line(error: Exception) -> str:
    return ascii(str(error).partition("\n")[0][:200])
