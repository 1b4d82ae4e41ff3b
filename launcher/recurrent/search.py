"""Beam search inside the graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from launcher.recurrent.placement import Tensor

Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def beam(
    step: Step, hidden: Tensor, width: int, start: int, end: int, max_length: Any
) -> tuple[Tensor, Tensor]:
    """Beam search, until every beam has written `end`. `hidden` has `width` rows for each sequence."""
    batch, never = tf.shape(hidden)[0] // width, tf.constant(float("-inf"), hidden.dtype)

    def extend(written: Tensor, scores: Tensor, ended: Tensor, hidden: Tensor) -> list[Tensor]:
        logits, hidden = step(tf.reshape(written[:, :, -1], [-1]), hidden)
        size = logits.shape[-1]
        ids = tf.range(size)
        going_on = tf.where((ids > 0) & tf.not_equal(ids, start), tf.nn.log_softmax(logits), never)
        # A beam that has ended has one way on, at no cost: padding.
        staying = tf.where(ids > 0, never, 0)
        totals = scores[..., None] + tf.where(
            ended[..., None], staying, tf.reshape(going_on, [batch, width, size])
        )
        scores, best = tf.math.top_k(tf.reshape(totals, [batch, width * size]), width)
        chosen, parents = best % size, best // size

        def of_parents(each: Tensor) -> Tensor:
            return tf.gather(each, parents, batch_dims=1)

        # With more beams than possible outputs, the spare ones count as ended.
        ended = of_parents(ended) | tf.equal(chosen, end) | tf.equal(scores, never)
        written = tf.concat([of_parents(written), tf.where(ended, 0, chosen)[..., None]], 2)
        hidden = tf.reshape(
            of_parents(tf.reshape(hidden, [batch, width, hidden.shape[1]])), [-1, hidden.shape[1]]
        )
        return [written, scores, ended, hidden]

    # All beams begin alike, so only the first may be extended.
    first_scores = tf.broadcast_to(tf.where(tf.range(width) > 0, never, 0), [batch, width])
    first = [tf.fill([batch, width, 1], start), first_scores, tf.zeros([batch, width], tf.bool), hidden]
    shapes = [[None, None, None], [None, None], [None, None], [None, hidden.shape[1]]]
    written, scores, _, _ = tf.while_loop(
        lambda written, _, ended, hidden: ~tf.reduce_all(ended) & (tf.shape(written)[2] <= max_length),
        extend,
        first,
        shape_invariants=list(map(tf.TensorShape, shapes)),
    )
    return written[:, :, 1:], tf.stop_gradient(scores)
