"""`launcher.recurrent`'s stacks as Keras 3 layers. See docs/recurrent.md."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from launcher.recurrent import cells, keras_variables
from launcher.recurrent.dropout import checked_rate
from launcher.recurrent.forward import Direction, Forward, side_by_side, to_weights
from launcher.recurrent.placement import Device, Tensor, on, placed, round_robin
from launcher.weights.layout import GATES, Kind, Recurrent

__all__ = ["GRU", "LSTM"]
Shape = tuple[int | None, ...]


class _Stack(keras.layers.Layer):  # type: ignore[misc]
    kind: ClassVar[Kind]
    reset_after = False

    def __init__(
        self,
        units: int | Sequence[int],
        devices: Device | Sequence[Device] = None,
        *,
        dropout: float = 0,
        return_sequences: bool = False,
        return_state: bool = False,
        bidirectional: bool = False,
        chunks: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        sizes = [int(size) for size in np.atleast_1d(units)]
        if min(sizes, default=0) < 1 or (chunks is not None and chunks < 1):
            raise ValueError("there must be a layer, and units and chunks must be at least 1")
        self.units = sizes[0] if np.ndim(units) == 0 else sizes
        self.devices = round_robin(devices, len(sizes))
        self.dropout, self.seed = checked_rate(dropout), seed
        self.bidirectional, self.chunks = bidirectional, chunks
        self.return_sequences, self.return_state = return_sequences, return_state
        self.supports_masking = True
        self.supports_jit = False  # Its loops are compiled already, and XLA cannot span tasks.
        self._sizes = sizes
        self._seeds = keras.random.SeedGenerator(seed) if dropout else None

    def build(self, sequences_shape: Shape, initial_state_shape: Any = None) -> None:
        if len(sequences_shape) != 3 or not (inputs := sequences_shape[-1]):
            raise ValueError(
                f"{self.name} needs [batch, time, features], with known features, not {sequences_shape}"
            )
        made, seeds = [], np.random.default_rng(self.seed)

        def seed() -> int | None:
            return None if self.seed is None else int(seeds.integers(1 << 30))

        for number, (units, device) in enumerate(zip(self._sizes, self.devices, strict=True)):
            width = len(GATES[self.kind]) * units
            # The layout of Keras's own layers, so that get_weights() and set_weights() carry over.
            parts = {
                "kernel": ((inputs, width), keras.initializers.GlorotUniform),
                "recurrent_kernel": ((units, width), keras.initializers.Orthogonal),
                "bias": ((2, width) if self.reset_after else (width,), lambda seed: self._first_bias),
            }
            made += [
                keras_variables.make(
                    device,
                    initializer(seed=seed()),
                    shape,
                    self.variable_dtype,
                    self.trainable,
                    f"{name}_{part}",
                )
                for name in self._names(number)
                for part, (shape, initializer) in parts.items()
            ]
            inputs = units * (1 + self.bidirectional)
        self._made = made

    def call(
        self, sequences: Tensor, initial_state: Any = None, mask: Tensor = None, training: Any = False
    ) -> Any:
        is_dropping = bool(self.dropout and training)
        holds = not self.bidirectional  # as in Keras's LSTM, and in its Bidirectional
        forward = Forward(
            self._directions(), False, self.chunks, functools.partial(self._noise, is_dropping), holds
        )
        mask = mask[0] if isinstance(mask, list | tuple) else mask
        outputs, final = forward(tf.cast(sequences, self.compute_dtype), initial_state, None, mask)
        if not self.return_sequences:
            last = [tf.nest.flatten(each)[0] for each in final[-1 - self.bidirectional :]]
            outputs = placed(self.devices[-1], side_by_side, *last)
        elif holds and mask is not None and initial_state is not None:
            has_begun = tf.cumsum(tf.cast(mask, tf.int32), 1)[..., None] > 0
            outputs = tf.where(has_begun, outputs, tf.zeros([], outputs.dtype))
        return (outputs, *tf.nest.flatten(final)) if self.return_state else outputs

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Any = None) -> Any:
        batch, steps, _ = sequences_shape
        shape = (batch, *[steps] * self.return_sequences, self._sizes[-1] * (1 + self.bidirectional))
        count = (1 + self.bidirectional) * (2 if self.kind == "lstm" else 1)
        return (
            (shape, *((batch, units) for units in self._sizes for _ in range(count)))
            if self.return_state
            else shape
        )

    def compute_mask(self, _inputs: Tensor, mask: Tensor) -> Any:
        own = tf.nest.flatten(mask)[0] if self.return_sequences else None
        return [own, *[None] * (len(self.compute_output_shape((1, 1, 1))) - 1)] if self.return_state else own

    def get_config(self) -> dict[str, Any]:
        units = list(self.units) if isinstance(self.units, list) else self.units
        names = "dropout", "return_sequences", "return_state", "bidirectional", "chunks", "seed"
        plain = {name: getattr(self, name) for name in names}
        return {**super().get_config(), "units": units, "devices": list(self.devices), **plain}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Drops the devices that do not exist, so that a saved model loads without its cluster."""
        devices = [each if not each or _exists(each) else None for each in config["devices"]]
        if missing := sorted(set(config["devices"]) - set(devices)):
            warnings.warn(
                f"{config['name']} runs in this process: there is no {', '.join(missing)}", stacklevel=2
            )
        settings: dict[str, Any] = config | {"devices": devices}
        return cls(**settings)

    def to_weights(self, session: Any = None) -> Recurrent:
        if not self.built:
            raise ValueError(f"{self.name} has no weights yet; call or build it first")
        return to_weights(self.kind, self._directions(self.variable_dtype), session)

    def _names(self, number: int) -> list[str]:
        return [f"layer{number}", f"layer{number}_backward"][: 1 + self.bidirectional]

    def _first_bias(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        """The initial bias: zeros, but 1 for an LSTM's forget gate."""
        gates = np.split(bias := np.zeros(shape), len(GATES[self.kind]), -1)
        gates[1] += self.kind == "lstm"
        return tf.constant(bias, dtype)

    def _directions(self, dtype: str | None = None) -> list[list[Direction]]:
        cell, remaining = cells.of(self.kind, self.reset_after), iter(self._made)

        def arranged(kernel: Tensor, recurrent: Tensor, bias: Tensor) -> list[Tensor]:
            first, *second = tf.unstack(bias) if self.reset_after else [bias]
            return [
                tf.cast(each, dtype or self.compute_dtype) for each in (kernel, first, recurrent, *second)
            ]

        def direction(name: str, device: Device) -> Direction:
            with on(device):
                values = [tf.convert_to_tensor(next(remaining).value) for _ in range(3)]
            return Direction(name, cell, device, placed(device, arranged, *values))

        return [
            [direction(name, device) for name in self._names(at)] for at, device in enumerate(self.devices)
        ]

    def _noise(self, is_dropping: bool, _layer: int, shape: list[Any]) -> Tensor:
        """The dropout mask. As in Keras, it is on each layer's inputs, and the same at each step."""
        if not is_dropping:
            return None
        ones = tf.ones([1, *shape[1:]], self.compute_dtype)
        return keras.random.dropout(ones, self.dropout, seed=self._seeds)


@keras.saving.register_keras_serializable(package="launcher")
class LSTM(_Stack):
    """From [batch, time, features] to the last output, or with `return_sequences` to all of them.

    `units` is one size, or one for each layer of a stack, and `devices` has a device for each layer.
    `return_state` adds h and c of each layer and direction, which is also the form of `initial_state`.
    """

    kind = "lstm"


@keras.saving.register_keras_serializable(package="launcher")
class GRU(_Stack):
    """As LSTM, with h alone as the state. It resets after its matmul, as Keras's does by default."""

    kind = "gru"
    reset_after = True


def _exists(device: str) -> bool:
    wanted = tf.DeviceSpec.from_string(device)
    present = [tf.DeviceSpec.from_string(each.name) for each in tf.config.list_logical_devices()]
    here = tf.DeviceSpec("localhost", 0, 0)
    return any(
        here.make_merged_spec(each) == here.make_merged_spec(each).make_merged_spec(wanted)
        for each in present
    )
