"""Ordinary models, from `model_cases`, match one process on workers, and share their work."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from model_cases import CASES, MissingError, keras
from simulated_workers import assert_as_one_process

ROWS = 7
QUICK = (
    *("Conv2D-dilation_rate-padding", "Conv3DTranspose-strides", "SeparableConv1D-strides", "MaxPooling2D"),
    *("BatchNormalization", "GroupNormalization", "causal_attention", "masked_GRU", "RandomRotation"),
    *("large_embedding", "accumulation", "mixed_float16", "metric-AUC-thresholds", "metric-MeanIoU"),
    *("ctc", "spectrogram", "evaluate", "predict"),
)
THOROUGH = (
    *("Conv2D-groups", "ConvLSTM1D-padding", "our_GRU", "float8", "RMSprop", "RandomPerspective"),
    *("metric-F1Score", "take_along_axis"),
)
FIXED = ("stateful_GRU", "ctc", "metric-Precision")
WITH_TF_KERAS = ("BatchNormalization", "LayerNormalization", "three_embeddings", "RandomFlip", "metric-AUC")
# Every worker applies all rows of an embedding's gradient, since it has all of the table.
SPARSE_UPDATE = {"Unique", "Square", "UnsortedSegmentSum", "ResourceScatterAdd", "ResourceScatterSub"}
# The ops that mix rows, and so may repeat some work.
MIXING = {
    **dict.fromkeys(("MixUp", "CutMix"), ("GatherV2",)),
    **dict.fromkeys(("RMSprop", "Adagrad", "Adafactor"), ("ScatterNd", "ConcatV2", "StridedSlice")),
    **dict.fromkeys(
        ("masked_mean", "loss-SparseCategoricalCrossentropy-ignore_class", "metric-MeanIoU-ignore_class"),
        ("Where", "GatherV2", "Sum"),
    ),
    "RandomElasticTransform": ("StridedSlice", "DepthwiseConv2dNative", "MatMul"),  # Keras loops over rows.
    "in_batch_negatives": ("StridedSliceGrad",),
    "sparse_ctc": ("GatherNd",),
}
# By case and whether the batch has any length. These repeat a few numbers a row, which shows in a tiny model.
MOST_REPEATED = {("metric-Precision-top_k", True): 0.03, ("RandomPerspective", False): 0.04}


def _check(name, dynamic):
    keras.utils.set_random_seed(0)
    try:
        step, batch = CASES[name](ROWS)
    except MissingError as error:
        pytest.skip(f"this Keras has no {error}")
    # Each worker rounds its own sums to the few bits of a half.
    tolerance = {"mixed_float16": 1e-3, "mixed_bfloat16": 1e-2}.get(name, 1e-4)
    dynamic = dynamic and "stateful" not in name
    work = assert_as_one_process(step, [(batch,)] * 2, dynamic=dynamic, tolerance=tolerance).partitioned.work
    allowed = {*MIXING.get(name, ()), *(SPARSE_UPDATE if batch[0].dtype == "int32" else ())}
    repeated = {node: flops for node, flops in work.repeated.items() if node.kind not in allowed}
    assert sum(repeated.values()) < work.shared * MOST_REPEATED.get((name, dynamic), 0.02), repeated


def _marked(quick, thorough=()):
    marks = {**dict.fromkeys(thorough, pytest.mark.thorough), **dict.fromkeys(quick, ())}
    return [pytest.param(name, marks=marks.get(name, pytest.mark.exhaustive)) for name in {**marks, **CASES}]


@pytest.mark.thorough
@pytest.mark.parametrize("name", _marked(QUICK, THOROUGH))
def test_a_batch_of_any_length(name):
    _check(name, dynamic=True)


@pytest.mark.parametrize("name", _marked(FIXED))
def test_a_batch_of_fixed_length(name):
    _check(name, dynamic=False)


@pytest.mark.releases
def test_a_function_of_tensorflow_1_in_a_loop():
    _check("dense_ctc", dynamic=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(
            [f"{__file__}::test_a_batch_of_any_length[{name}]" for name in WITH_TF_KERAS],
            marks=pytest.mark.thorough,
            id="some",
        ),
        pytest.param([f"{__file__}::test_a_batch_of_any_length"], marks=pytest.mark.exhaustive, id="all"),
    ],
)
def test_with_tf_keras(chosen):
    script = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "-q", "-n0", "-m", "", "-p", "no:cacheprovider", *chosen]
    done = subprocess.run(
        command, env={**os.environ, "TF_USE_LEGACY_KERAS": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]


def _work(function, *row, dynamic=True):
    batch = (np.random.default_rng(0).uniform(size=(ROWS, *row)).astype("float32"),)
    return assert_as_one_process(function, [batch], dynamic=dynamic).partitioned.work


@pytest.mark.parametrize(
    ("function", "row", "products"),
    [
        (lambda x: tf.nn.conv2d(x, tf.ones([3, 3, 2, 5]), 1, "VALID"), (6, 6, 2), 4 * 4 * 3 * 3 * 2 * 5),
        (lambda x: tf.nn.depthwise_conv2d(x, tf.ones([3, 3, 2, 5]), [1] * 4, "SAME"), (6, 6, 2), 36 * 90),
        (lambda x: tf.matmul(x, x, transpose_b=True), (2, 5, 3), 2 * 5 * 5 * 3),
        (lambda x: tf.einsum("bthd,bshd->bhts", x, x), (5, 2, 3), 2 * 5 * 5 * 3),
        (lambda x: tf.einsum("...i,...j->...ij", x, x), (5, 3), 5 * 3 * 3),
        (lambda x: tf.einsum("btc,cde->btde", x, tf.ones([3, 4, 6])), (5, 3), 5 * 3 * 4 * 6),
    ],
)
def test_the_work_of_a_product_is_its_multiplications_and_additions(function, row, products):
    assert _work(function, *row) == (pytest.approx(2 * ROWS * products), {})


def test_the_work_of_a_loop_is_that_of_its_turns():
    def turns(count):
        return lambda x: tf.while_loop(lambda _: True, lambda y: [tf.sin(y)], [x], maximum_iterations=count)

    assert _work(turns(100), 3).shared == 20 * _work(turns(5), 3).shared > 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_noise_that_every_worker_draws_whole_is_repeated_work(dynamic):
    def noisy(x):
        return tf.transpose(x) + tf.random.stateless_normal([50, tf.shape(x)[0]], [1, 2])

    work = _work(noisy, 50, dynamic=dynamic)
    assert "StatelessRandomNormalV2" in {node.kind for node in work.repeated}
    assert sum(work.repeated.values()) >= work.shared / 2


def test_a_sparse_update_costs_its_rows_and_not_its_table():
    def repeated(words):
        table = tf.Variable(tf.ones([words, 4]))

        def step(x):
            table.assign_add(tf.math.unsorted_segment_sum(x * table[0], tf.argmax(x, 1), words))

        return sum(_work(step, 4).repeated.values())

    assert repeated(20000) == repeated(40000) > 0
