"""One direction of one layer over a sequence's chunks.

Each chunk is differentiated by itself, so a chunk can leave for the next task, forward or backward, while
this one works on the next. TensorFlow's executor does the scheduling. The weights' gradients are
held back, to fill the time in which the pipeline drains.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.recurrent import scan
from launcher.recurrent.cells import Tensors
from launcher.recurrent.placement import Device, Tensor, beside, on, unwatched
from launcher.recurrent.products import LoopMatrix

_WORTH_TRANSPOSING = 8  # steps


def run(
    scans: scan.Scans,
    device: Device,
    weights: Tensors,
    xs: Tensors,
    masks: Tensors,
    state: Tensors,
    has_layer_below: bool,
) -> tuple[Tensors, Tensors]:
    """Returns the output chunks and the last state. `weights` are kernel, bias and recurrent weights."""
    # Apart, a later chunk's inputs can be projected on a spare core while this chunk's loop runs.
    forward = scans.forward if len(xs) > 1 else scans.forward_as_one_op
    order = sorted(range(len(xs)), reverse=scans.reverse)
    histories: dict[int, tuple[Tensor, Tensor, Tensors]] = {}

    def chunk(index: int, first: Tensors, stand_in: Tensor) -> tuple[Tensor, Tensors]:
        def call(x: Tensor, *rest: Tensor) -> tuple[Tensors, Callable[..., Any]]:
            (x, first), mask = unwatched((x, rest[:-1])), masks[index]
            with tf.name_scope("forward"):
                output, last, history = forward(x, mask, first, [*fixed[:2], ahead, *fixed[3:]])
            histories[index] = x, mask, history

            def gradient(*upstream: Tensor) -> list[Tensor]:
                with beside(matrix.transposed), tf.name_scope("backward"):
                    d_output, *d_last = unwatched([tf.convert_to_tensor(each) for each in upstream])
                    d_first, d_projected = scans.backward(d_output, mask, d_last, history, matrix)
                    return [scan.input_gradient(d_projected, fixed[0]), *d_first, d_projected]

            return [output, *last], gradient

        output, *last = tf.custom_gradient(call)(xs[index], *first, stand_in)
        return output, last

    def stand_ins(*_weights: Tensor) -> tuple[Tensors, Callable[..., Any]]:
        """Empty stand-ins for each chunk's projected inputs, whose gradients are the real ones."""

        def gradient(*upstream: Tensor) -> list[Tensor]:
            with beside(matrix.transposed), tf.name_scope("backward"):
                d_projected = [tf.ensure_shape(each, [None, None, fixed[0].shape[1]]) for each in upstream]
                # The layer below waits for this one's chunks, and nobody waits for these products.
                with tf.control_dependencies([d_projected[order[0]]] * has_layer_below):
                    parts = [scans.weight_gradients(*histories[at], d_projected[at]) for at in order]
                return [tf.add_n(each) for each in zip(*parts, strict=True)]

        return [tf.compat.v1.placeholder_with_default(tf.zeros([], x.dtype), None) for x in xs], gradient

    outputs: list[Tensor] = [None] * len(xs)
    with on(device):
        values = [tf.convert_to_tensor(weight) for weight in weights]
        fixed = unwatched(values)
        matrix = LoopMatrix(fixed[2], tf.transpose(fixed[2]))
        is_short = sum(x.shape[0] or _WORTH_TRANSPOSING for x in xs) < _WORTH_TRANSPOSING
        ahead = LoopMatrix(fixed[2]) if is_short else matrix
        projected = tf.custom_gradient(stand_ins)(*values)
        for index in order:
            outputs[index], state = chunk(index, state, projected[index])
    return outputs, state
