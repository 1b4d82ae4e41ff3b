"""What a partitioned step does besides arithmetic: effects and their order, noise, messages and errors."""

import numpy as np
import pytest
import tensorflow as tf
from partition_cases import loop, plain, rows, weight, with_gradients
from simulated_workers import Workers, assert_as_one_process

from launcher.data_parallel.program import Loaded
from launcher.partition.graph import UnsupportedError
from launcher.partition.writing import write


def floats(*shape):
    return np.random.default_rng(shape).uniform(0.1, 0.9, shape).astype(np.float32)


def check(function, *lengths, row=(3,)):
    return assert_as_one_process(
        plain(function), [(floats(each, *row),) for each in lengths or [7]], dynamic=True
    )


@pytest.mark.releases
def test_text_is_looked_up_on_the_lead_and_its_rows_are_shared():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b", "c"], [1, 2, 3]), 0)

    def step(text):
        scores = tf.gather(weight(4, 2), table.lookup(tf.strings.lower(text))) @ weight(2, 3)
        best = tf.gather(tf.constant(["a", "b", "c"]), tf.argmin(scores, 1))
        return (
            scores,
            table.lookup(best),
            tf.strings.join([text, best]),
            tf.tile(text, [tf.argmax(scores[0]) + 1]),
        )

    outcome = assert_as_one_process(plain(step), [(np.array(list("AbxCcaB")),)], dynamic=True)
    assert outcome.partitioned.on_lead == [2, 3]
    assert outcome.partitioned.work.shared > 0


def test_a_table_that_the_step_fills_is_filled_once():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def step(x):
        keys = tf.range(tf.cast(rows(x), tf.int64))
        table.insert(keys, table.lookup(keys) + (x * weight())[:, 0])
        return table.lookup(keys) * x[:, 1]

    x = floats(7, 3)
    workers = Workers(plain(step), (x,))
    for steps in (1, 2):
        for (found,) in workers((x,)):
            np.testing.assert_allclose(found, steps * weight().numpy() * x[:, 0] * x[:, 1], 1e-5)


def test_ragged_and_sparse_inputs():
    def step(words, features):
        embedded = tf.reduce_sum(tf.gather(weight(5, 2), words), 1)
        return embedded * tf.sparse.sparse_dense_matmul(features, weight(3, 2)), words.to_tensor()

    # As many values as rows, so that both are dealt out.
    words = tf.ragged.constant([[1, 2], [], [4], [0, 3]])
    features = tf.sparse.from_dense(tf.constant([[0, 1.0, 0], [0, 0, 0], [2, 0, 3], [0, 0, 4]]))
    assert_as_one_process(plain(step), [(words, features)])


@pytest.mark.releases
@pytest.mark.parametrize("length", [7, 2])
def test_callbacks_and_prints_run_once_with_the_whole_batch(tmp_path, length):
    seen = []

    def note(value):
        seen.append(np.shape(value))
        return np.asarray(value) * 2

    def step(x):
        early = tf.numpy_function(note, [x], tf.float32)
        late = tf.py_function(note, [early * weight()], tf.float32)
        tf.print(tf.shape(late), output_stream=f"file://{tmp_path}/printed")
        (looped,) = loop(
            2, lambda _, y: [tf.reshape(tf.numpy_function(note, [y], tf.float32), tf.shape(x))], x * weight()
        )
        return late + looped + tf.numpy_function(note, [x * weight()], tf.float32, stateful=False)

    x = floats(length, 3)
    for (found,) in Workers(plain(step), (x,), dynamic=True)((x,)):
        np.testing.assert_allclose(found, 10 * x * weight(), 1e-5)
    assert seen == [(length, 3)] * 5
    assert (tmp_path / "printed").read_text() == f"[{length} 3]\n"


def test_a_gradient_goes_through_a_callback():
    check(with_gradients(lambda x: tf.ensure_shape(tf.py_function(tf.cumsum, [x], tf.float32), x.shape)))


@pytest.mark.releases
def test_variables_are_read_and_written_in_the_order_of_one_process():
    total, state, table = tf.Variable(1.0), tf.Variable(floats(7, 3)), tf.Variable(floats(5, 3))

    @tf.function(autograph=False)
    def add(x):
        total.assign_add(tf.reduce_sum(x * total) * 0.01)

    def step(x):
        before, indices = x * total, tf.cast(x[:, 0] * 5, tf.int32)
        add(x)
        looked_up = tf.gather(table, indices)
        table.scatter_add(tf.IndexedSlices(x, indices))
        loop(2, lambda _: (add(state + x), ())[1])
        tf.cond(tf.reduce_max(x) > 0.5, lambda: state.assign(state * x + total), state.read_value)
        return before, x * total, looked_up, tf.gather(table, indices), state + x

    check(step, 7, 7)


def test_an_op_waits_for_what_an_op_that_is_left_out_waited_for():
    def step(x):
        with tf.control_dependencies([tf.identity(tf.debugging.check_numerics(x * weight(), ""))]):
            return tf.square(x)

    nodes = {node.kind: node for node in check(step).partitioned.function.nodes()}
    assert nodes["CheckNumerics"] in nodes["Square"].controls


def test_a_variable_that_only_the_lead_could_use_is_refused():
    def step(x):
        return tf.data.Dataset.from_tensors(x).reduce(
            0.0, lambda total, y: total + tf.reduce_sum(y * weight())
        )

    with pytest.raises(UnsupportedError, match="only the lead"):
        check(step)


def test_seeded_noise_goes_on_as_in_one_process():
    generator = tf.random.Generator.from_seed(1)

    def step(x):
        # Each turn's shape waits for the last turn, or one process would draw in any order.
        (looped,) = loop(2, lambda _, y: [sometimes(y) + tf.random.normal(tf.shape(y), seed=3)], x)
        return tf.nn.dropout(x, 0.5, seed=1), x + generator.normal(tf.shape(x)), looped

    def sometimes(x):
        return tf.cond(rows(x) < 7, lambda: tf.nn.dropout(x, 0.5, seed=2), lambda: x)

    outcome = check(step, 7, 5, 2, 7)
    assert (outcome.messages, outcome.culprits) == (1, [])
    check(
        lambda x: (tf.random.shuffle(x * weight(), 2), tf.random.categorical(x * weight(), 2, seed=1)), 7, 5
    )


def test_unseeded_noise_differs_between_rows_and_steps():
    def step(x):
        return tf.random.normal(tf.shape(x)), tf.random.normal(tf.shape(x)), tf.random.normal([1, 4])

    x, drawn = floats(7, 4), []
    workers = Workers(plain(step), (x,), dynamic=True)
    for _ in range(2):
        lead, *others = (np.concatenate(each) for each in workers((x,)))
        np.testing.assert_array_equal(others, [lead, lead])
        drawn += map(tuple, lead)
    assert len(set(drawn)) == len(drawn) == 30


@pytest.mark.parametrize("seed", [None, 1])
def test_a_worker_draws_only_the_numbers_of_its_rows(seed):
    x = floats(100, 3)
    workers = Workers(plain(lambda x: tf.reduce_sum(tf.nn.dropout(x, 0.5, seed=seed))), (x,), dynamic=True)
    workers((x,))
    assert workers.sent == [1]
    # The same program, but it returns what the random op makes.
    function = workers.outcome.partitioned.function
    (draw,) = [node for node in function.all_nodes() if "Random" in node.kind]
    function.outputs, function.effects = [draw.outputs[0]], []
    drawing = Loaded([each.SerializeToString() for each in write(function, f"drawing_{seed}")])
    (numbers,) = drawing(
        [tf.constant([20, 30, 100, 1, 3, 0]), tf.zeros([1], tf.int64), tf.constant(x[20:30])]
    )
    assert numbers.shape == [30]


def test_an_op_that_draws_without_saying_so_gives_all_workers_one_result():
    def step(x):
        return tf.raw_ops.FractionalMaxPool(value=x * weight(), pooling_ratio=[1, 1.5, 1.5, 1])[0]

    x = floats(3, 30, 30, 1)
    lead, *others = Workers(plain(step), (x,))((x,))
    np.testing.assert_array_equal(others, [lead, lead])


def test_independent_sums_travel_together_and_unneeded_ones_stay():
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(x @ weight(3, 4) + weight(4)) @ weight(4, 2))
        unneeded = tf.reduce_sum(x, 0)
        counted = tf.reduce_sum(tf.cast(x > 0.5, tf.int8))
        return (
            loss,
            counted,
            tape.gradient(loss, tape.watched_variables()),
            tf.shape(unneeded),
            tf.zeros_like(unneeded),
        )

    workers = Workers(plain(step), (floats(7, 3),), dynamic=True)
    workers.check((floats(7, 3),))
    assert workers.sent == [1 + 1 + 12 + 4 + 8]
    workers.check((floats(2, 3),))
    assert workers.sent == []


def test_a_variance_about_a_shifted_mean_takes_two_messages():
    def step(x):
        shifted = x - tf.reduce_mean(x, 0)
        return tf.reduce_mean(tf.square(shifted), 0) - tf.square(tf.reduce_mean(shifted, 0))

    workers = Workers(plain(step), (floats(7, 3),), dynamic=True)
    workers.check((floats(7, 3),))
    assert workers.sent == [3, 3 + 3]


def test_a_total_over_a_loop_is_sent_once_and_a_check_that_holds_gathers_nothing():
    def step(x):
        tf.debugging.assert_positive(x)
        return loop(5, lambda at, total: [total + tf.reduce_sum(x * tf.cast(at, tf.float32))], 1.0)

    workers = Workers(plain(step), (floats(70, 3),), dynamic=True)
    workers.check((floats(70, 3),))
    assert sum(workers.sent) == 3 + 1  # each worker's verdict, and the total
    with pytest.raises(tf.errors.InvalidArgumentError, match="x > 0"):
        workers((floats(70, 3) - 0.11,))


@pytest.mark.releases
def test_a_compiled_function_stays_compiled_unless_it_has_a_sum_and_keeps_its_noise():
    def noisy(x):
        return x * tf.random.stateless_normal(tf.shape(x), [1, 2]) + tf.random.stateless_uniform([3], [3, 4])

    alone = tf.function(noisy, jit_compile=True, autograph=False)
    together = tf.function(lambda x: noisy(x) / tf.reduce_sum(x), jit_compile=True, autograph=False)
    nodes = check(lambda x: (alone(x), together(x))).partitioned.function.nodes()
    calls = [node for node in nodes if node.called and node.origin]
    assert [node.functions[0].is_compiled for node in calls] == [True, False]


def test_gathered_rows_keep_every_bit():
    special = np.array([-0.0, 0.0, np.inf, -np.inf, np.nan, 3e38, -1e-30], np.float32)

    def step(x):
        scaled = x * tf.sign(weight())
        return scaled, tf.numpy_function(np.copy, [scaled], tf.float32), tf.cast(scaled, tf.float64)

    for outputs in Workers(plain(step), (special,))((special,)):
        for each in outputs:
            np.testing.assert_array_equal(each, special)
            np.testing.assert_array_equal(np.signbit(each)[:4], np.signbit(special)[:4])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + weight(8, 3),
        lambda x: tf.reshape(x, [8, 3]),
        lambda x: tf.ensure_shape(x, [8, 3]),
    ],
    ids=["added", "reshaped", "ensured"],
)
def test_a_step_for_one_length_fails_on_another_as_one_process_does(step):
    workers = Workers(plain(lambda x: tf.reduce_sum(step(x))), (floats(8, 3),), dynamic=True)
    assert workers.check((floats(8, 3),)).culprits == []
    with pytest.raises(tf.errors.InvalidArgumentError):
        workers((floats(7, 3),))


def test_a_branch_that_is_not_taken_asks_nothing_of_the_batch():
    def step(x):
        other = weight(4, 3) * 2
        return tf.cond(tf.equal(rows(x), 4), lambda: x + other, lambda: x)

    check(step, 4, 7)


def test_a_list_that_an_op_needs_whole_is_kept_whole():
    def step(x):
        (held,) = loop(2, lambda at, held: [held.write(at, x * x)], tf.TensorArray(tf.float32, 2))
        return held.concat()

    check(with_gradients(step))


def test_a_list_may_hold_elements_of_several_shapes():
    def step(x):
        held = tf.TensorArray(tf.float32, 3, infer_shape=False).write(0, x).write(1, x[:, :1])
        held = held.write(2, tf.concat([x, x], 0))
        return [held.read(at) for at in range(3)]

    check(step)


def test_a_loop_may_take_a_turn_for_each_row():
    check(
        with_gradients(lambda x: (tf.map_fn(tf.cumsum, x), tf.scan(lambda total, row: total * row, x))), 7, 4
    )


def test_a_loop_may_change_the_shape_of_its_variable():
    def step(x):
        def turn(at, y):
            return at + 1, tf.concat([y, y], 1)

        invariants = tf.TensorShape([]), tf.TensorShape([None, None])
        _, grown = tf.while_loop(lambda at, _: at < 2, turn, (0, x), invariants)
        return tf.shape(grown), tf.reduce_mean(grown)

    check(step)


def test_a_partition_may_put_every_row_in_one_part():
    def step(x, parts):
        return with_gradients(lambda y: tf.dynamic_partition(y, parts, 2)[0])(x)

    assert_as_one_process(plain(step), [(floats(4, 3), np.zeros(4, np.int32))])


def test_an_axis_of_unknown_length_may_turn_out_to_broadcast():
    def step(x, y):
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            loss = tf.reduce_sum(tf.sin(x * y))
        return loss, tape.gradient(loss, [x, y])

    shapes = [((7, 4, 2), (7, 4, 2)), ((7, 4, 2), (7, 1, 2)), ((7, 4, 2), (1, 4, 2)), ((7, 0, 2), (7, 1, 2))]
    assert_as_one_process(plain(step), [(floats(*x), floats(*y)) for x, y in shapes], dynamic="all")


def test_integers_that_wrap_around_are_not_taken_for_lengths():
    def step(x):
        zero = tf.constant(2**16) * tf.constant(2**16)
        return tf.reduce_sum(x, tf.minimum(zero, 1)), tf.constant(2**62, tf.int64) * 4 // 3 < 1

    check(step)


def test_a_gradient_through_a_large_weight_transposes_the_rows_instead(monkeypatch):
    monkeypatch.setattr("launcher.internals.tensorflow.multiplies_with_eigen", lambda: True)
    outcome = assert_as_one_process(with_gradients(lambda x: x @ weight(256, 300) / 99), [(floats(7, 256),)])
    products = [node for node in outcome.partitioned.function.nodes() if node.kind == "MatMul"]
    assert [node.attr("transpose_b") for node in products] == [False] * 3
    assert not outcome.culprits
