"""A stack's forward pass, whoever owns its variables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from launcher.recurrent import cells, chunks, pipeline, scan
from launcher.recurrent.cells import Tensors
from launcher.recurrent.dropout import scaled
from launcher.recurrent.placement import Device, Tensor, fan_out, on, placed
from launcher.weights.layout import Cell, Kind, Recurrent, WeightsError


class Direction(NamedTuple):
    name: str
    cell: cells.Cell
    device: Device
    weights: Tensors  # the kernel, the bias, and the recurrent ones

    @property
    def units(self) -> int:
        return int(self.weights[2].shape[0])


Layers = Sequence[Sequence[Direction]]


class Forward(NamedTuple):
    layers: Layers
    time_major: bool
    chunks: int | None
    # From a layer's number and [time, batch, features]: factors for its inputs, if any. Time may be 1.
    noise: Callable[[int, list[Any]], Tensor]
    holds: bool = False  # A masked step's output is the state's h, and not zero.

    def __call__(self, x: Tensor, state: Any, lengths: Tensor, mask: Tensor) -> tuple[Tensor, list[Any]]:
        first, last = self.layers[0][0].device, self.layers[-1][0].device
        with on(first):
            x = self._checked(x)
            steps, batch = (
                x.shape[axis] or tf.shape(x)[axis] for axis in ((0, 1) if self.time_major else (1, 0))
            )
            chunking = chunks.Chunking(steps, self.chunks or self._default_chunks(steps, batch))
            mask = self._mask(steps, batch, lengths, mask, needed=chunking.pads)
            masks = [None] * chunking.count if mask is None else chunking.split(mask)
        xs = placed(first, lambda x: chunking.split(self._time_first(x)), x)
        initial, final = iter(self._states(state, batch, x.dtype)), []
        for number, layer in enumerate(self.layers):
            device = layer[0].device
            with on(device):
                # Drawn for the whole sequence, so that the chunks change nothing.
                noise = self.noise(number, [steps, batch, xs[0].shape[-1]])
                if noise is not None:
                    pieces = [noise] * len(xs) if noise.shape[0] == 1 else chunking.split(noise)
                    xs = [scaled(device, x, piece) for x, piece in zip(xs, pieces, strict=True)]
                # One copy for each direction, so that their gradients are added on this device.
                copies = list(zip(*(fan_out(x, len(layer)) for x in xs), strict=True))
            halves = []
            for reverse, (direction, own) in enumerate(zip(layer, copies, strict=True)):
                with tf.name_scope(direction.name):
                    scans = scan.scans(direction.cell, bool(reverse), self.holds)
                    outputs, ended = pipeline.run(
                        scans, device, direction.weights, own, masks, next(initial), number > 0
                    )
                halves.append(outputs)
                final.append(tuple(ended) if len(ended) > 1 else ended[0])
            xs = (
                halves[0]
                if len(layer) == 1
                else [placed(device, side_by_side, *pair) for pair in zip(*halves, strict=True)]
            )
        return placed(last, lambda *xs: self._time_first(chunking.join(xs)), *xs), final

    def _checked(self, x: Tensor) -> Tensor:
        size = self.layers[0][0].weights[0].shape[0]
        if not x.shape.is_compatible_with([None, None, size]) or 0 in x.shape.with_rank(3)[:2]:
            axes = "time, batch" if self.time_major else "batch, time"
            raise ValueError(f"x must be [{axes}, {size}] and not empty, but it is {x.shape}")
        return tf.ensure_shape(x, [None, None, size])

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

    def _states(self, state: Any, batch: int | Tensor, dtype: Any) -> list[Tensors]:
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
                    tf.zeros(shape, dtype) if each is None else each
                    for each in given[number * count :][:count]
                )
                known = [batch if isinstance(batch, int) else None, direction.units]
                states.append([tf.ensure_shape(tf.convert_to_tensor(each, dtype), known) for each in own])
        return states


def side_by_side(*halves: Tensor) -> Tensor:
    return tf.concat(halves, -1)


def to_weights(kind: Kind, layers: Layers, session: Any) -> Recurrent:
    session = session or tf.compat.v1.get_default_session()
    if not (session or tf.executing_eagerly()):
        raise WeightsError("a stack in a graph has its values in a session; pass that as `session`")

    def read(direction: Direction) -> Cell:
        values = session.run(list(direction.weights)) if session else map(tf.identity, direction.weights)
        kernel, bias, recurrent, *second = (np.asarray(each, np.float32) for each in values)
        return Cell(kernel, recurrent, bias, next(iter(second), None), direction.cell.hard_slope)

    return Recurrent(kind, tuple(tuple(map(read, layer)) for layer in layers))
