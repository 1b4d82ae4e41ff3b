"""Stacks of LSTM or GRU layers, each on a device of its own."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from launcher.recurrent import cells, chunks, pipeline
from launcher.recurrent.cells import Tensors
from launcher.recurrent.placement import Device, Tensor, Uniform, fan_out, on, placed, variable
from launcher.weights.layout import Cell, Kind, Recurrent


class _Direction(tf.Module):  # type: ignore[misc]
    def __init__(self, cell: type[cells.Cell], device: Device, values: dict[str, Any], name: str) -> None:
        super().__init__(name)
        self.cell, self.device = cell, device
        with self.name_scope:
            self.weights = [variable(device, name, value) for name, value in values.items()]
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
        dtype: Any = tf.float32,
        seed: int | None = None,
        name: str | None = None,
        _stored: Recurrent | None = None,
    ) -> None:
        super().__init__(name or self.kind)
        sizes = [int(size) for size in np.atleast_1d(units)]
        if min([input_size, *sizes]) < 1 or not sizes or (chunks is not None and chunks < 1):
            raise ValueError("there must be a layer, and input_size, units and chunks must be at least 1")
        places = [devices] if isinstance(devices, str | None) else list(devices) or [None]
        self.input_size, self.time_major, self.dtype, self._chunks = (
            input_size,
            time_major,
            tf.as_dtype(dtype),
            chunks,
        )
        uniform = Uniform(seed, self.dtype)
        self.layers: list[list[_Direction]] = []
        with self.name_scope:
            for number, size in enumerate(sizes):
                if _stored:
                    values = [self._stored_values(cell) for cell in _stored.layers[number]]
                else:
                    values = [self._new_values(uniform, input_size, size) for _ in range(1 + bidirectional)]
                device = places[number % len(places)]
                names = f"layer{number}", f"layer{number}_backward"
                self.layers.append(
                    [
                        _Direction(self._cell(each), device, each, name)
                        for each, name in zip(values, names, strict=False)
                    ]
                )
                input_size = sum(direction.units for direction in self.layers[-1])
        self.output_size = input_size

    def __call__(
        self, x: Tensor, state: Any = None, lengths: Tensor = None, mask: Tensor = None
    ) -> tuple[Tensor, list[Any]]:
        """Returns the last layer's outputs, laid out as `x` is, and the final state.

        A state has an entry for each layer and direction: (h, c) for an LSTM and h for a GRU, each
        [batch, units]. Steps past `lengths` [batch], or where `mask` (x's first two axes) is false, leave
        the state as it is and output zeros.
        """
        first, last = self.layers[0][0].device, self.layers[-1][0].device
        with on(first):
            x = self._checked(x)
            steps, batch = (
                x.shape[axis] or tf.shape(x)[axis] for axis in ((0, 1) if self.time_major else (1, 0))
            )
            chunking = chunks.Chunking(steps, self._chunks or self._default_chunks(steps, batch))
            mask = self._mask(steps, batch, lengths, mask, needed=chunking.pads)
            masks = [None] * chunking.count if mask is None else chunking.split(mask)
        xs = placed(first, lambda x: chunking.split(self._time_first(x)), x)
        initial, final = iter(self._states(state, batch)), []
        for layer in self.layers:
            device = layer[0].device
            # One copy for each direction, so that their gradients are added on this device.
            with on(device):
                copies = list(zip(*(fan_out(x, len(layer)) for x in xs), strict=True))
            halves = []
            for reverse, (direction, own) in enumerate(zip(layer, copies, strict=True)):
                with tf.name_scope(direction.name):
                    outputs, ended = pipeline.run(
                        direction.cell, bool(reverse), device, direction.weights, own, masks, next(initial)
                    )
                halves.append(outputs)
                final.append(tuple(ended) if len(ended) > 1 else ended[0])
            xs = (
                halves[0]
                if len(layer) == 1
                else [placed(device, _side_by_side, *pair) for pair in zip(*halves, strict=True)]
            )
        return placed(last, lambda *xs: self._time_first(chunking.join(xs)), *xs), final

    def _checked(self, x: Tensor) -> Tensor:
        x = tf.convert_to_tensor(x, self.dtype)
        if not x.shape.is_compatible_with([None, None, self.input_size]) or 0 in x.shape.with_rank(3)[:2]:
            axes = "time, batch" if self.time_major else "batch, time"
            raise ValueError(f"x must be [{axes}, {self.input_size}] and not empty, but it is {x.shape}")
        return tf.ensure_shape(x, [None, None, self.input_size])

    def _default_chunks(self, steps: int | Tensor, batch: int | Tensor) -> int:
        # A bidirectional layer's first output needs its last input, so the next layer cannot start early.
        if len({layer[0].device for layer in self.layers}) == 1 or any(
            len(layer) > 1 for layer in self.layers
        ):
            return 1
        known = (size if isinstance(size, int) else None for size in (steps, batch))
        return chunks.default_count(next(known), next(known), max(layer[0].units for layer in self.layers))

    def _mask(self, steps: Any, batch: Any, lengths: Tensor, mask: Tensor, needed: bool) -> Tensor:
        if lengths is not None and mask is not None:
            raise ValueError("give lengths or a mask, not both")
        if lengths is not None:
            mask = tf.range(steps)[:, None] < tf.reshape(tf.cast(lengths, tf.int32), [batch])
        elif mask is not None:
            mask = self._time_first(tf.ensure_shape(tf.cast(mask, tf.bool), [None, None]))
        return tf.fill([steps, batch], True) if needed and mask is None else mask

    def _time_first(self, x: Tensor) -> Tensor:
        return x if self.time_major else tf.transpose(x, [1, 0, 2][: x.shape.rank])

    def _states(self, state: Any, batch: int | Tensor) -> list[Tensors]:
        directions = [direction for layer in self.layers for direction in layer]
        count = directions[0].cell.states
        given = [None] * (count * len(directions)) if state is None else tf.nest.flatten(state)
        if len(given) != count * len(directions):
            each = "an (h, c) pair" if count > 1 else "an h"
            raise ValueError(
                f"state must be a list of {len(directions)}: {each} for each layer and direction"
            )
        states: list[Tensors] = []
        for number, direction in enumerate(directions):
            with on(direction.device):
                shape = [batch, direction.units]
                own = (
                    tf.zeros(shape, self.dtype) if each is None else each
                    for each in given[number * count :][:count]
                )
                known = [batch if isinstance(batch, int) else None, direction.units]
                states.append(
                    [tf.ensure_shape(tf.convert_to_tensor(each, self.dtype), known) for each in own]
                )
        return states

    def _new_values(self, uniform: Uniform, inputs: int, units: int) -> dict[str, Any]:
        width = units * (4 if self.kind == "lstm" else 3)
        # An LSTM begins by remembering: its forget gate's bias is 1.
        forget = np.arange(width) // units == 1 if self.kind == "lstm" else np.zeros(width)
        return {
            "kernel": uniform([inputs, width], (6 / (inputs + units)) ** 0.5),
            "bias": uniform([width], 0, forget.astype(self.dtype.as_numpy_dtype)),
            "recurrent_kernel": uniform([units, width], units**-0.5),
        }

    def _stored_values(self, cell: Cell) -> dict[str, Any]:
        names = [
            "kernel",
            "bias",
            "recurrent_kernel",
            *["recurrent_bias"] * (cell.recurrent_bias is not None),
        ]
        return {name: functools.partial(tf.constant, getattr(cell, name), self.dtype) for name in names}

    def _cell(self, values: dict[str, Any]) -> type[cells.Cell]:
        if self.kind == "lstm":
            return cells.LSTMCell
        return cells.GRUResetAfter if "recurrent_bias" in values else cells.GRUResetBefore


class LSTM(_Stack):
    """`units` has a size for each layer, and `devices` a device for each, starting over if it is shorter.

    `chunks` is how many pieces the sequence is pipelined in; it changes the speed, not the result.
    """

    kind = "lstm"


class GRU(_Stack):
    """As LSTM. With `reset_after`, as in PyTorch and Keras, the reset gate applies after the matmul."""

    kind = "gru"

    def __init__(self, *args: Any, reset_after: bool = True, **kwargs: Any) -> None:
        self._reset_after = reset_after
        super().__init__(*args, **kwargs)

    def _new_values(self, uniform: Uniform, inputs: int, units: int) -> dict[str, Any]:
        values = super()._new_values(uniform, inputs, units)
        return values | {"recurrent_bias": uniform([3 * units], 0)} if self._reset_after else values


def from_weights(weights: Recurrent, devices: Device | Sequence[Device] = None, **options: Any) -> LSTM | GRU:
    """A trainable stack with what `launcher.weights.load` read. `options` are as for LSTM."""
    stack = LSTM if weights.kind == "lstm" else GRU
    units = [layer[0].units for layer in weights.layers]
    return stack(weights.input_size, units, devices, _stored=weights, **options)


def _side_by_side(forward: Tensor, backward: Tensor) -> Tensor:
    return tf.concat([forward, backward], -1)
