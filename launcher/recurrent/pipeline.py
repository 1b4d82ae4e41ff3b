"""One direction of one layer over a sequence's chunks.

Each chunk is differentiated by itself, so a chunk can leave for the next task, forward or backward, while
this one works on the next. TensorFlow's executor does the scheduling.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.recurrent import scan
from launcher.recurrent.cells import Cell, Tensors
from launcher.recurrent.placement import Device, Tensor, beside, fan_out, on, unwatched
from launcher.recurrent.products import LoopMatrix

_WORTH_TRANSPOSING = 8  # steps


def run(
    cell: Cell,
    reverse: bool,
    holds: bool,
    device: Device,
    weights: Tensors,
    xs: Tensors,
    masks: Tensors,
    state: Tensors,
) -> tuple[Tensors, Tensors]:
    """`weights` are the kernel, the bias and the recurrent ones. Returns output chunks and last state."""
    scans = scan.scans(cell, reverse, holds)
    # Apart, a later chunk's inputs can be projected on a spare core while this chunk's loop runs.
    forward = scans.forward if len(xs) > 1 else scans.forward_as_one_op

    def chunk(x: Tensor, mask: Tensor, first: Tensors, own: Tensors) -> tuple[Tensor, Tensors]:
        def call(x: Tensor, *rest: Tensor) -> tuple[Tensors, Callable[..., Any]]:
            x, first = unwatched((x, rest[: cell.states]))
            with tf.name_scope("forward"):
                output, last, history = forward(x, mask, first, [*fixed[:2], ahead, *fixed[3:]])

            def gradient(*upstream: Tensor) -> list[Tensor]:
                with beside(matrix.transposed), tf.name_scope("backward"):
                    d_output, *d_last = unwatched([tf.convert_to_tensor(each) for each in upstream])
                    d_first, d_projected = scans.backward(d_output, mask, d_last, history, matrix)
                    d_x = scan.input_gradient(d_projected, fixed[0])
                    return [d_x, *d_first, *scans.weight_gradients(x, mask, history, d_projected)]

            return [output, *last], gradient

        output, *last = tf.custom_gradient(call)(x, *first, *own)
        return output, last

    outputs: list[Tensor] = [None] * len(xs)
    with on(device):
        values = [tf.convert_to_tensor(weight) for weight in weights]
        fixed = unwatched(values)
        matrix = LoopMatrix(fixed[2], tf.transpose(fixed[2]))
        is_short = sum(x.shape[0] or _WORTH_TRANSPOSING for x in xs) < _WORTH_TRANSPOSING
        ahead = LoopMatrix(fixed[2]) if is_short else matrix
        copies = [fan_out(value, len(xs)) for value in values]
        for index in sorted(range(len(xs)), reverse=reverse):
            outputs[index], state = chunk(xs[index], masks[index], state, [each[index] for each in copies])
    return outputs, state
