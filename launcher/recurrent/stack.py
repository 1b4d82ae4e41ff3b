"""Stacks of LSTM or GRU layers, each on a device of its own."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from launcher.recurrent import cells, tracking
from launcher.recurrent.chunks import chosen
from launcher.recurrent.dropout import checked_rate, kept
from launcher.recurrent.forward import Direction, Forward, to_weights
from launcher.recurrent.placement import Device, Tensor, Uniform, round_robin, variable
from launcher.weights.layout import Cell, Kind, Recurrent


class _Direction(tf.Module):  # type: ignore[misc]
    """One direction of one layer. Checkpoints name its variables by their positions in `weights`."""

    def __init__(
        self, cell: cells.Cell, device: Device, values: dict[str, Any], name: str, trainable: bool
    ) -> None:
        super().__init__(name)
        self.cell, self.device = cell, device
        with self.name_scope:
            self.weights = [variable(device, name, value, trainable) for name, value in values.items()]
        self.units = self.weights[2].shape[0]


class _Stack(tf.Module):  # type: ignore[misc]
    kind: ClassVar[Kind]

    def __init__(
        self,
        input_size: int,
        units: int | Sequence[int],
        devices: Device | Sequence[Device] = None,
        *,
        bidirectional: bool = False,
        time_major: bool = True,
        chunks: int | None = None,
        dropout: float = 0,
        trainable: bool = True,
        dtype: Any = tf.float32,
        seed: int | None = None,
        name: str | None = None,
        _stored: Recurrent | None = None,
    ) -> None:
        super().__init__(name or self.kind)
        sizes = [int(size) for size in np.atleast_1d(units)]
        if min([input_size, *sizes]) < 1 or not sizes or (chunks is not None and chunks < 1):
            raise ValueError("there must be a layer, and input_size, units and chunks must be at least 1")
        self.dropout, self._seed = checked_rate(dropout), seed
        if dropout and len(sizes) == 1:
            warnings.warn("dropout is between layers, so with one layer it does nothing", stacklevel=2)
        places = round_robin(devices, len(sizes))
        self.input_size, self.dtype = input_size, tf.as_dtype(dtype)
        self.time_major, self._chunks = time_major, chunks
        uniform = Uniform(seed, self.dtype)
        self.layers: list[list[_Direction]] = []
        with self.name_scope:
            for number, size in enumerate(sizes):
                slopes: list[float | None] = [None, None]
                if _stored:
                    values = [self._stored_values(cell) for cell in _stored.layers[number]]
                    slopes = [cell.hard_slope for cell in _stored.layers[number]]
                else:
                    values = [self._new_values(uniform, input_size, size) for _ in range(1 + bidirectional)]
                names = f"layer{number}", f"layer{number}_backward"
                self.layers.append(
                    [
                        _Direction(
                            cells.of(self.kind, len(each) > 3, slope), places[number], each, name, trainable
                        )
                        for each, slope, name in zip(values, slopes, names, strict=False)
                    ]
                )
                input_size = sum(direction.units for direction in self.layers[-1])
        self.output_size = input_size

    def __call__(
        self, x: Tensor, state: Any = None, lengths: Tensor = None, mask: Tensor = None, training: Any = False
    ) -> tuple[Tensor, list[Any]]:
        """Returns the last layer's outputs, laid out as `x` is, and the final state.

        A state has an entry for each layer and direction: (h, c) for an LSTM and h for a GRU, each
        [batch, units]. Steps past `lengths` [batch], or where `mask` (x's first two axes) is false, leave
        the state as it is and output zeros. `training` turns dropout on, and may be a tensor.
        """
        tracking.refuse_if_unseen(self)

        def noise(layer: int, shape: list[Any]) -> Tensor:
            return kept(shape, self.dropout, training, self.dtype, self._seed, layer) if layer else None

        with chosen(self, x) as count:
            forward = Forward(self._directions(), self.time_major, count or self._chunks, noise)
            return forward(tf.convert_to_tensor(x, self.dtype), state, lengths, mask)

    def to_weights(self, session: Any = None) -> Recurrent:
        """Its present values. In a graph they come from `session`, or from the default one."""
        return to_weights(self.kind, self._directions(), session)

    def _directions(self) -> list[list[Direction]]:
        return [
            [Direction(each.name, each.cell, each.device, each.weights) for each in layer]
            for layer in self.layers
        ]

    def _new_values(self, uniform: Uniform, inputs: int, units: int) -> dict[str, Any]:
        width = units * (4 if self.kind == "lstm" else 3)
        # An LSTM's forget gate starts with a bias of 1.
        forget = np.arange(width) // units == 1 if self.kind == "lstm" else np.zeros(width)
        return {
            "kernel": uniform([inputs, width], (6 / (inputs + units)) ** 0.5),
            "bias": uniform([width], 0, forget.astype(self.dtype.as_numpy_dtype)),
            "recurrent_kernel": uniform([units, width], units**-0.5),
        }

    def _stored_values(self, cell: Cell) -> dict[str, Any]:
        names = ["kernel", "bias", "recurrent_kernel"]
        if cell.recurrent_bias is not None:
            names.append("recurrent_bias")
        return {name: functools.partial(tf.constant, getattr(cell, name), self.dtype) for name in names}


class LSTM(_Stack):
    """`units` has a size for each layer, and `devices` a device for each, starting over if it is shorter.

    `chunks` is how many pieces the sequence is pipelined in; it changes the speed, not the result.
    `dropout` is the share of each layer's outputs, but for the last's, that `training` sets to zero.
    """

    kind = "lstm"


class GRU(_Stack):
    """As LSTM. With `reset_after`, as in PyTorch and Keras, the reset gate applies after the matmul."""

    kind = "gru"

    def __init__(
        self,
        input_size: int,
        units: int | Sequence[int],
        devices: Device | Sequence[Device] = None,
        *,
        reset_after: bool = True,
        bidirectional: bool = False,
        time_major: bool = True,
        chunks: int | None = None,
        dropout: float = 0,
        trainable: bool = True,
        dtype: Any = tf.float32,
        seed: int | None = None,
        name: str | None = None,
        _stored: Recurrent | None = None,
    ) -> None:
        self._reset_after = reset_after
        super().__init__(
            input_size,
            units,
            devices,
            bidirectional=bidirectional,
            time_major=time_major,
            chunks=chunks,
            dropout=dropout,
            trainable=trainable,
            dtype=dtype,
            seed=seed,
            name=name,
            _stored=_stored,
        )

    def _new_values(self, uniform: Uniform, inputs: int, units: int) -> dict[str, Any]:
        values = super()._new_values(uniform, inputs, units)
        return values | {"recurrent_bias": uniform([3 * units], 0)} if self._reset_after else values


def from_weights(weights: Recurrent, devices: Device | Sequence[Device] = None, **options: Any) -> LSTM | GRU:
    """A trainable stack with what `launcher.weights.load` read. `options` are as for LSTM."""
    stack = LSTM if weights.kind == "lstm" else GRU
    units = [layer[0].units for layer in weights.layers]
    return stack(weights.input_size, units, devices, _stored=weights, **options)
