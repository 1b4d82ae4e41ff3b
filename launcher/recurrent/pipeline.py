"""One direction of one layer over a sequence's chunks.

Each chunk is differentiated by itself, so a chunk can leave for the next task, forward or backward, while
this one works on the next. TensorFlow's executor does the scheduling.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.recurrent import scan
from launcher.recurrent.cells import Cell, Tensors
from launcher.recurrent.placement import Device, Tensor, beside, on, unwatched


def run(
    cell: type[Cell],
    reverse: bool,
    device: Device,
    weights: Tensors,
    xs: Tensors,
    masks: Tensors,
    state: Tensors,
) -> tuple[Tensors, Tensors]:
    """`weights` are the kernel, the bias and the recurrent ones. Returns output chunks and last state."""
    scans = scan.scans(cell, reverse)
    inputs: list[Tensor] = [None] * len(xs)
    outputs: list[Tensor] = [None] * len(xs)
    histories: list[Tensors] = [[]] * len(xs)

    def tap(*_: Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        """Gives each chunk a token, whose gradient is that of the chunk's projected inputs.

        So the weights' gradients come from all chunks together, when the last has been passed on.
        """

        def gradient(*d_projected: Tensor) -> Tensors:
            with beside(transposed):
                shaped = [tf.ensure_shape(each, [None, None, fixed[0].shape[1]]) for each in d_projected]
                return list(scans.weight_gradients(inputs, masks, histories, unwatched(shaped)))

        # Of unknown shape, since a gradient must have the shape of its tensor.
        return [
            tf.compat.v1.placeholder_with_default(tf.zeros([], fixed[0].dtype), None) for _ in xs
        ], gradient

    def chunk(index: int, x: Tensor, first: Tensors, token: Tensor) -> tuple[Tensor, Tensors]:
        def call(x: Tensor, _token: Tensor, *rest: Tensor) -> tuple[Tensors, Callable[..., Any]]:
            inputs[index] = unwatched(x)
            output, last, histories[index] = scans.forward(
                inputs[index], masks[index], unwatched(rest[: cell.states]), fixed
            )

            def gradient(d_output: Tensor, *d_last: Tensor) -> list[Tensor]:
                with beside(transposed):
                    d_output, *dense = unwatched([tf.convert_to_tensor(each) for each in (d_output, *d_last)])
                    d_first, d_projected = scans.backward(
                        d_output, masks[index], dense, histories[index], transposed
                    )
                    d_x = scan.input_gradient(d_projected, fixed[0])
                    return [d_x, d_projected, *d_first, *[None] * len(fixed)]

            return [output, *last], gradient

        # The weights are arguments only so that TensorFlow does not go looking for their variables.
        output, *last = tf.custom_gradient(call)(x, token, *first, *fixed)
        return output, last

    with on(device):
        values = [tf.convert_to_tensor(weight) for weight in weights]
        fixed = unwatched(values)
        transposed = tf.transpose(fixed[2])  # Once, since a matmul that transposes is slower at every step.
        tokens = tf.custom_gradient(tap)(*values)
        for index in sorted(range(len(xs)), reverse=reverse):
            outputs[index], state = chunk(index, xs[index], state, tokens[index])
    return outputs, state
