"""Matrix products, each in the form that is fastest for its size."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.internals import table
from launcher.recurrent.placement import Tensor, compiled

_LARGE = 200_000  # weights
_FEW_ROWS = 64
_ALL = slice(None)
_barrier, _has_onednn = table.OPTIMIZATION_BARRIER.get(), table.HAS_ONEDNN.get()


def for_each_step(x: Tensor, matrix: Tensor, transpose_b: bool = False) -> Tensor:
    """[time, batch, features] times a matrix."""
    matmul = _by_xla if _is_for_xla(matrix.shape.num_elements()) else tf.matmul
    product = matmul(tf.reshape(x, [-1, x.shape[-1]]), matrix, transpose_b=transpose_b)
    steps, batch = (x.shape[axis] or tf.shape(x)[axis] for axis in (0, 1))
    return tf.reshape(product, [steps, batch, product.shape[-1]])


def weight_gradient(rows: Tensor, d_rows: Tensor) -> Tensor:
    """The gradient of W in `rows @ W`."""
    if not _is_for_xla(rows.shape[1] * d_rows.shape[1]):
        return tf.matmul(rows, d_rows, transpose_a=True)
    return _by_xla(tf.transpose(rows), d_rows)  # XLA is slow when it transposes the first factor itself.


class LoopMatrix(NamedTuple):
    """A matrix that a compiled loop uses at every step.

    Its transpose is made once, since a matmul that transposes is slower at every step. Without the transpose
    it can only go forward, and needs no compiler.
    """

    values: Tensor
    transposed: Tensor = None

    def forward(self, rows: Tensor, columns: slice = _ALL) -> Tensor:
        if self.transposed is not None and self._goes_first(rows):
            return _turned(self.transposed[columns], rows)
        # Outside XLA, even a slice of everything is an op.
        return rows @ (self.values if columns == _ALL else self.values[:, columns])

    def backward(self, d_rows: Tensor, columns: slice = _ALL) -> Tensor:
        if self._goes_first(d_rows):
            return _turned(self.values[:, columns], d_rows)
        return d_rows @ self.transposed[columns]

    def _goes_first(self, rows: Tensor) -> bool:
        """Whether the matrix should be the first factor. With few rows, XLA is then up to twice as fast."""
        return bool(self.values.shape.num_elements() >= _LARGE and (rows.shape[0] or 0) <= _FEW_ROWS)


def _is_for_xla(weights: int) -> bool:
    """Whether to use XLA's matmul: a tenth slower than oneDNN's, up to twice as fast as the default."""
    return weights >= _LARGE and not _has_onednn()


def _by_xla(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return tf.ensure_shape(
        _matmul(a.dtype, transpose_b)(a, b), [a.shape[0], b.shape[0 if transpose_b else 1]]
    )


@functools.cache
def _matmul(dtype: Any, transpose_b: bool) -> Any:
    """A compiled matmul with one trace for all shapes, or TensorFlow would warn of retracing."""
    signature = [tf.TensorSpec([None, None], dtype)] * 2
    return compiled(lambda a, b: tf.matmul(a, b, transpose_b=transpose_b), signature)


def _turned(matrix: Tensor, rows: Tensor) -> Tensor:
    """rows @ matrixᵀ as (matrix @ rowsᵀ)ᵀ. The barriers keep XLA from turning it back."""
    (columns,) = _barrier(tf.transpose(rows))
    return tf.transpose(_barrier(matrix @ columns)[0])
