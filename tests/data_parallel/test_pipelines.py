"""A pipeline whose maps have moved to the workers gives the rows of the original, in its order."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

from launcher.data_parallel import pipeline
from launcher.data_parallel.program import Place, bounds
from launcher.internals import datasets, hooks
from launcher.internals.tensorflow import FunctionDef

pytestmark = pytest.mark.releases
Dataset = tf.data.Dataset


@pytest.fixture(autouse=True)
def shuffles_can_move():
    with hooks.temporary():
        datasets.share_seed_generators()
        yield


def moved_ops(moved):
    recipe = moved.preparer.recipe
    texts = [*recipe.library, *(text for program, _ in recipe.batch_maps for text in program.library)]
    return {node.op for text in texts for node in FunctionDef.FromString(text).node_def}


def on_two_workers(moved):
    for serial, raw in enumerate(moved.raw):
        if (total := len(raw[0])) < 2:
            yield moved.whole(raw)
            continue
        parts = [
            moved.preparer(
                [each[begin:end] for each in raw], Place(begin, end, total, rank, 2), serial
            ).tensors
            for rank, (begin, end) in enumerate(bounds(total, 2))
        ]
        yield moved.element([tf.concat(each, 0) for each in zip(*parts, strict=True)])


def assert_same(make):
    """Over two epochs, after one that the script has read itself."""
    original, twin = make(), make()
    list(original), list(twin)
    moved = pipeline.split(twin)
    for _ in range(2):
        for found, wanted in zip(on_two_workers(moved) if moved else twin, original, strict=True):
            tf.nest.map_structure(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-6), found, wanted)
    return moved


def table():
    pairs = tf.lookup.KeyValueTensorInitializer(tf.range(5, dtype=tf.int64), tf.range(5.0) * 7)
    return tf.lookup.StaticHashTable(pairs, -1.0)


def looked_up(data):
    found = table()
    return data.map(lambda x, y: (tf.sin(x) + found.lookup(y % 7), y))


def zipped(data):
    labels = Dataset.range(99).map(lambda y: y * y)
    return Dataset.zip((data, labels)).map(lambda pair, other: (pair[0], pair[1] + other))


def called_back(data):
    count = itertools.count()
    number = lambda: tf.ensure_shape(tf.numpy_function(lambda: np.float32(next(count)), [], tf.float32), [])  # noqa: E731
    return data.map(lambda x, y: (tf.cos(x) + number(), y))


ANYWHERE = [
    lambda data: data.map(lambda x, y: (tf.tanh(x) * 2, y + 1), tf.data.AUTOTUNE),
    lambda data: data.map(lambda x, y: (x + tf.random.normal(tf.shape(x), seed=1), y)),
    lambda data: data.map(lambda x, y: (tf.cond(tf.reduce_sum(x) > 1, lambda: x, lambda: -x), y)),
    lambda data: data.map(lambda x, y: (x - tf.reduce_mean(x, 0), y)),
    lambda data: data.shuffle(7, seed=3),
    lambda data: data.shuffle(7, seed=4, reshuffle_each_iteration=False),
    lambda data: data.repeat(2),
    lambda data: data.skip(1),
    lambda data: data.take(15),
    lambda data: data.prefetch(2),
    lambda data: data.with_options(tf.data.Options()),
]
ON_ROWS = [looked_up, zipped, called_back, lambda data: data.filter(lambda x, y: y % 5 > 0)]


@pytest.mark.parametrize("seed", range(25))
def test_random_pipelines(seed):
    draw = random.Random(seed)
    rows = draw.choices([*ANYWHERE, *ON_ROWS, *ANYWHERE[:1] * 3], k=draw.randint(1, 5))
    stages = [*rows, lambda data: data.batch(4, seed % 2 == 0), *draw.choices(ANYWHERE, k=draw.randint(0, 2))]
    if called_back in rows:  # Its count would show how far a prefetch has read.
        stages = [each for each in stages if each not in (ANYWHERE[8], zipped)]

    def make():
        data = Dataset.from_tensor_slices((np.linspace(0, 1, 63, dtype="f4").reshape(21, 3), np.arange(21)))
        for stage in stages:
            data = stage(data)
        return data

    assert_same(make)


def test_files_are_read_by_the_lead_and_decoded_by_the_workers(tmp_path):
    keras = pytest.importorskip("keras")
    for at in range(7):
        tf.io.write_file(f"{tmp_path}/{at % 2}/{at}.png", tf.io.encode_png(np.full((5, 6, 3), at, "uint8")))

    def make():
        data = keras.utils.image_dataset_from_directory(tmp_path, batch_size=3, image_size=(4, 4), seed=1)
        return data.map(lambda x, y: (x / 255, y))

    moved = assert_same(make)
    assert {"DecodeImage", "ResizeBilinear", "RealDiv"} <= moved_ops(moved)
    assert "ReadFile" not in moved_ops(moved)


def test_records_are_parsed_by_the_workers_and_unseeded_draws_differ(tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "rows")) as writer:
        for at in range(8):
            feature = tf.train.Feature(float_list=tf.train.FloatList(value=[at]))
            writer.write(tf.train.Example(features={"feature": {"x": feature}}).SerializeToString())

    def parsed(record):
        row = tf.io.parse_single_example(record, {"x": tf.io.FixedLenFeature([], tf.float32)})
        return {"x": row["x"], "noise": tf.random.uniform([])}

    tf.random.set_seed(None)
    data = tf.data.TFRecordDataset(path).map(parsed).batch(4)
    moved = pipeline.split(data.map(lambda rows: {**rows, "more": tf.random.uniform(tf.shape(rows["x"]))}))
    rows = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *on_two_workers(moved))
    assert {"ParseExampleV2", "RandomUniform"} <= moved_ops(moved)
    assert rows["x"].tolist() == list(range(8))
    assert len({*rows["noise"], *rows["more"]}) == 16


def test_an_unseeded_split_by_a_shuffle_stays_apart():
    tf.random.set_seed(None)
    rows = Dataset.range(40).map(lambda x: x + 1).shuffle(40, reshuffle_each_iteration=False)
    trained = np.concatenate(list(on_two_workers(pipeline.split(rows.take(20).batch(5)))))
    assert {*trained, *rows.skip(20).as_numpy_iterator()} == set(range(1, 41))


def test_only_a_pipeline_that_cannot_see_the_script_is_self_contained():
    numbers, level = tf.data.Dataset.range(8), tf.Variable(1, dtype=tf.int64)
    generated = tf.data.Dataset.from_generator(lambda: [1], tf.int64)
    assert datasets.is_self_contained(numbers.shuffle(4).map(tf.square).batch(2))
    for seeing in (
        generated.batch(2),
        numbers.map(lambda each: each * level).batch(2),
        numbers.map(lambda each: tf.numpy_function(abs, [each], tf.int64)),
        numbers.flat_map(lambda _: generated),
        tf.data.Dataset.zip(numbers, generated),
    ):
        assert not datasets.is_self_contained(seeing)


def test_a_pipeline_deeper_than_pythons_stack_is_read():
    part = dataset = tf.data.Dataset.range(4)
    for _ in range(1100):
        dataset = dataset.concatenate(part)
    assert len(list(datasets.stages(dataset))) == 2201
    assert datasets.is_self_contained(dataset)
