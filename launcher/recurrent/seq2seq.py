"""A GRU encoder on one device and a GRU decoder with attention on another. Ids are [batch, time]; 0 pads."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.recurrent import search
from launcher.recurrent.cells import GRUResetAfter
from launcher.recurrent.dropout import checked_rate, kept, scaled
from launcher.recurrent.forward import side_by_side
from launcher.recurrent.placement import Device, Tensor, Uniform, on, placed, unwatched, variable
from launcher.recurrent.products import LoopMatrix
from launcher.recurrent.stack import GRU


class DecoderState(NamedTuple):
    hidden: Tensor  # [batch, units]
    memory: Tensor  # [batch, source time, units]: the encoder's outputs
    mask: Tensor  # [batch, source time]


class Seq2Seq(tf.Module):  # type: ignore[misc]
    """Ids `start` and `end` are the model's to add: sources and targets hold neither."""

    def __init__(
        self,
        vocabulary_size: int,
        units: int = 128,
        encoder_device: Device = None,
        decoder_device: Device = None,
        *,
        embedding_size: int = 32,
        start: int = 1,
        end: int = 2,
        dropout: float = 0,
        dtype: Any = tf.float32,
        seed: int | None = None,
        name: str = "seq2seq",
    ) -> None:
        super().__init__(name)
        if units % 2 or not (0 < start < vocabulary_size and 0 < end < vocabulary_size and start != end):
            raise ValueError("units must be even, and start and end two ids from 1 to vocabulary_size - 1")
        self.start, self.end, self._here, self._there = start, end, encoder_device, decoder_device
        self.dropout, self._seed = checked_rate(dropout), seed
        uniform, table = Uniform(seed, dtype), [vocabulary_size, embedding_size]
        options: dict[str, Any] = {"time_major": False, "dtype": dtype, "seed": seed}
        with self.name_scope:
            self.source_embedding = variable(encoder_device, "source_embedding", uniform(table, 1))
            self.encoder = GRU(
                embedding_size, units // 2, encoder_device, bidirectional=True, name="encoder", **options
            )
            self.target_embedding = variable(decoder_device, "target_embedding", uniform(table, 1))
            self.decoder = GRU(embedding_size, units, decoder_device, name="decoder", **options)
            self.head = [
                variable(decoder_device, "blend", uniform([2 * units, units], (2 / units) ** 0.5)),
                variable(decoder_device, "output_kernel", uniform([units, vocabulary_size], units**-0.5)),
                variable(decoder_device, "output_bias", uniform([vocabulary_size], 0)),
            ]

    def encode(self, source: Tensor, training: Any = False) -> DecoderState:
        """The state that decoding begins with."""
        with on(self._here):
            source = _ids(source)
            mask = tf.not_equal(source, 0)
            embedded = self._dropped(
                self._here, _embed(self._here, self.source_embedding, source), training, 0
            )
            memory, last = self.encoder(embedded, mask=mask)
            memory = self._dropped(self._here, memory, training, 1)
            return DecoderState(placed(self._here, side_by_side, *last), memory, mask)

    def step(self, ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
        """From the ids just written [batch]: the next logits [batch, vocabulary] and the next state."""
        with on(self._there):
            kernel, bias, matrix, recurrent_bias = self.decoder.layers[0][0].weights
            projected = tf.gather(self.target_embedding, ids) @ kernel + bias
            (hidden,), _ = GRUResetAfter().step(
                projected, [state.hidden], [LoopMatrix(matrix), recurrent_bias]
            )
            hidden = tf.where(tf.not_equal(ids, 0)[:, None], hidden, state.hidden)
            return _attend(state.mask, hidden[:, None], state.memory, *self.head)[:, 0], state._replace(
                hidden=hidden
            )

    def logits(self, source: Tensor, target: Tensor, training: Any = False) -> Tensor:
        """Teacher forcing: [batch, time + 1, vocabulary], for each id of `target` and then for `end`."""
        state = self.encode(source, training)
        with on(self._there):
            given = tf.pad(_ids(target), [[0, 0], [1, 0]], constant_values=self.start)
            embedded = self._dropped(
                self._there, _embed(self._there, self.target_embedding, given), training, 2
            )
            outputs, _ = self.decoder(embedded, [state.hidden], mask=tf.not_equal(given, 0))
            outputs = self._dropped(self._there, outputs, training, 3)
            return placed(
                self._there, functools.partial(_attend, state.mask), outputs, state.memory, *self.head
            )

    def loss(self, source: Tensor, target: Tensor, training: Any = False) -> Tensor:
        """The mean cross-entropy of the targets' ids and their ends."""
        with on(self._there):
            target = _ids(target)
            # Padding moves to the end, so that each id is predicted from the one before it.
            order = tf.argsort(tf.cast(tf.equal(target, 0), tf.int32), stable=True)
            target = tf.gather(target, order, batch_dims=1)
            lengths = tf.math.count_nonzero(target, 1, dtype=tf.int32)
            ends = tf.one_hot(lengths, tf.shape(target)[1] + 1, self.end, 0)
            labels = tf.pad(target, [[0, 0], [0, 1]]) + ends

        def mean(logits: Tensor) -> Tensor:
            counts = tf.cast(tf.not_equal(labels, 0), logits.dtype)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            return tf.reduce_sum(losses * counts) / tf.reduce_sum(counts)

        return placed(self._there, mean, self.logits(source, target, training))

    def greedy(self, source: Tensor, max_length: Any = 50) -> Tensor:
        """[batch, time]: the likeliest id at each step, up to and without `end`, then zeros."""
        return self.beam(source, 1, max_length)[0][:, 0]

    def beam(self, source: Tensor, width: int = 4, max_length: Any = 50) -> tuple[Tensor, Tensor]:
        """The `width` best outputs [batch, width, time], best first, and their log-probabilities."""
        if width < 1:
            raise ValueError("width must be at least 1")
        encoded = unwatched(self.encode(source))
        with on(self._there):
            state = DecoderState(*(tf.repeat(each, width, 0) for each in encoded))

            def step(ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
                logits, after = self.step(ids, state._replace(hidden=hidden))
                return logits, after.hidden

            return search.beam(step, state.hidden, width, self.start, self.end, max_length)

    def _dropped(self, device: Device, x: Tensor, training: Any, place: int) -> Tensor:
        factors = kept(tf.shape(x), self.dropout, training, x.dtype, self._seed, place)
        return x if factors is None else scaled(device, x, factors)


def _ids(ids: Tensor) -> Tensor:
    return tf.ensure_shape(tf.cast(ids, tf.int32), [None, None])


def _embed(device: Device, table: Tensor, ids: Tensor) -> Tensor:
    return placed(device, lambda table: tf.gather(table, ids), table)


def _attend(
    mask: Tensor, outputs: Tensor, memory: Tensor, blend: Tensor, kernel: Tensor, bias: Tensor
) -> Tensor:
    """Logits from each decoder output and the part of the source that resembles it."""
    scores = tf.where(mask[:, None], tf.matmul(outputs, memory, transpose_b=True), outputs.dtype.min)
    context = tf.nn.softmax(scores) @ memory
    return tf.tanh(tf.concat([outputs, context], -1) @ blend) @ kernel + bias
