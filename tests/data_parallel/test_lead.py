"""With `data_parallel`, one process runs the script, and the others compute what it sends them."""

import json
import os
import signal
import textwrap

import numpy as np
import pytest
from harness import JOBS, row
from once_programs import LOOPS, SHARED, WORKER, assert_as_under_python, in_jupyter, script


@pytest.mark.thorough
@pytest.mark.releases
def test_custom_loops_are_shared_and_follow_what_python_changes(work):
    run = assert_as_under_python(work, SHARED, script(LOOPS))
    assert {each["step"] for each in run.events("sharing")} == {"train()", "from_iterator()", "evaluate()"}
    assert all(each["bytes_per_step"] for each in run.events("sharing"))
    assert "warning" not in run.stderr


@pytest.mark.thorough
def test_a_generator_may_wait_for_the_callback_of_the_step_before(work):
    job = script("""
        import queue
        losses = queue.Queue()
        def replay():
            for _ in range(5):
                yield X[:8], Y[:8] + losses.get()
        losses.put(0)
        specs = tf.TensorSpec((8, 3)), tf.TensorSpec(Y[:8].shape)
        data = tf.data.Dataset.from_generator(replay, output_signature=specs)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mse")
        feedback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda at, logs: losses.put(at))
        model.fit(data, steps_per_epoch=5, verbose=0, callbacks=[feedback])
        tell(weights=model.get_weights()[0])
    """)
    assert assert_as_under_python(work, SHARED, job).events("sharing")


@pytest.mark.thorough
def test_reading_a_slow_batch_ahead_is_no_cost_of_sharing(work):
    job = script("""
        class Slow(keras.utils.PyDataset):
            def __len__(self):
                return 12
            def __getitem__(self, index):
                time.sleep(0.5)
                return X, Y
        made().fit(Slow(), verbose=0)
    """)
    run = work.launch(SHARED, job, flags=["--trace=off"]).ends()
    times = [row["lead_time"] for each in run.events("steps") for row in each["calls"] if "lead_time" in row]
    calls, _, _, plumbing_us = np.sum(times, 0)
    assert plumbing_us / calls < 250_000


def test_what_is_around_fit_happens_once(work):
    job = script("""
        os.mkdir("results")
        words = list({f"word{number}" for number in range(20)})
        lookup = keras.layers.StringLookup(vocabulary=words)
        model = keras.Sequential([keras.Input((), dtype="string"), lookup, keras.layers.Embedding(21, 1)])
        model.compile(keras.optimizers.SGD(5.0), "mse")
        labels = np.array([int(word[4:]) for word in words], "float32")[:, None]
        data = tf.data.Dataset.from_tensor_slices((words, labels)).batch(20).cache("results/cache")
        def note(epoch, logs):
            print(epoch, file=open("results/epochs", "a"), flush=True)
        noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
        model.fit(data, epochs=int(input()), verbose=0, callbacks=[noting])
        tell(error=np.abs(model.predict(data, verbose=0) - labels).max())
    """)
    with work.write("answer", "20\n").open() as answer:
        run = work.launch(SHARED, job, stdin=answer).ends()
    assert json.loads(run.stdout)["error"] < 1e-3
    assert (work.path / "results" / "epochs").read_text().split() == list(map(str, range(20)))
    assert run.report["sharing"]["workers"] == 2
    assert run.report["sharing"]["shared_share"] > 0.9
    assert "no snapshots" not in run.stderr


@pytest.mark.exhaustive
@pytest.mark.releases
def test_an_error_in_a_workers_rows_is_the_scripts_to_catch(work):
    job = script("""
        class Positive(keras.layers.Layer):
            def call(self, x):
                tf.debugging.Assert(tf.reduce_all(x < 100), ["too large"])
                return x

        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(5, 1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        checked, caught = made(Positive()), []
        for call in (
            lambda: model.train_on_batch(np.array([0, 1, 2, 7]), Y[:4]),
            lambda: model.train_on_batch(np.array([7, 1, 2, 0]), Y[:4]),
            lambda: checked.predict_on_batch(np.vstack([X, 1000 * np.ones((1, 3), "float32")])),
        ):
            try:
                call()
            except tf.errors.InvalidArgumentError as error:
                caught.append([each in error.message for each in ("7 is not in [0, 5)", "large", "job.py")])
        model.fit(np.arange(24) % 5, Y, batch_size=8, shuffle=False, verbose=0)
        tell(caught=caught, weights=model.get_weights()[0])
    """)
    run = assert_as_under_python(work, SHARED, job)
    assert [each[:2] for each in json.loads(run.stdout)["caught"]] == [[1, 0], [1, 0], [0, 1]]
    assert "Traceback" not in run.stderr


@pytest.mark.thorough
def test_many_models_leave_the_workers_memory_flat_and_a_waiting_worker_is_idle(work):
    job = script(WORKER) + textwrap.dedent("""
        kept, sizes = [], []
        for _ in range(14):
            kept.append(weights := tf.Variable(tf.ones([3, 2_000_000])))
            @tf.function
            def step(x):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(x @ weights)
                weights.assign_sub(tape.gradient(loss, weights))
            step(X[:2])
            sizes.append(worker().memory_info().rss / 1e6)
        before = sum(worker().cpu_times()[:2])
        time.sleep(3)
        tell(sizes=sizes, cpu_s=sum(worker().cpu_times()[:2]) - before)
    """)
    found = json.loads(work.launch(SHARED, job, flags=["--trace=off"]).ends().stdout)
    assert max(found["sizes"][-3:]) - max(found["sizes"][4:7]) < 3 * 24
    assert found["cpu_s"] < 0.3


@pytest.mark.thorough
def test_unchanged_weights_are_sent_once_and_drift_names_its_variable(work):
    job = script("""
        from launcher.task.workers import leading
        def summed(call):
            group = leading.active.lead._generations.group
            before = group.bytes_summed
            call()
            return group.bytes_summed - before

        table = tf.Variable(tf.ones([100_000, 4]), name="table")
        @tf.function
        def step(rows):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table, rows) ** 2)
            table.scatter_sub(tape.gradient(loss, table))
        rows = tf.range(8)
        step(rows)
        quiet = [summed(lambda: step(rows)) for _ in range(3)]
        table.assign(2 * table)
        tell(quiet=quiet, written=summed(lambda: step(rows)))

        bias = tf.Variable(0.0, name="bias")
        @tf.function
        def meddled(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x - bias) ** 2)
            bias.assign_sub(0.1 * tape.gradient(loss, bias))
            tf.py_function(lambda: bias.assign_add(1.0), [], tf.float32)
        meddled(X)
    """)
    run = work.launch(SHARED, job).ends(1)
    found = json.loads(run.stdout)
    assert max(found["quiet"]) < 10_000 < 1_600_000 < found["written"]
    assert "the variable 'bias' on /job:worker/task:1 differs" in run.report["failure"]["reason"]


@pytest.mark.thorough
def test_ctrl_c_leaves_the_workers_usable(work):
    job = script("""
        model = made(rate=0.001)
        try:
            model.fit(X, Y, batch_size=2, epochs=10**6, callbacks=[say], verbose=0)
        except KeyboardInterrupt:
            tell(loss=model.evaluate(X, Y, verbose=0), alone=np.mean((model(X) - Y) ** 2))
    """)
    run = work.launch(SHARED + "grace_period: 60", job).until("running")
    run.process.send_signal(signal.SIGINT)
    found = json.loads(run.ends(130).stdout)
    assert found["loss"] == pytest.approx(found["alone"], rel=1e-4)


@pytest.mark.thorough
def test_a_killed_worker_is_the_cause(work):
    job = script("made().fit(X, Y, batch_size=2, epochs=10**6, verbose=0, callbacks=[say])")
    run = work.launch(SHARED, job).until("running")
    os.kill(run.pid("/job:worker/task:1"), signal.SIGKILL)
    failure = run.ends(69).report["failure"]
    assert (failure["task"], failure["reason"][:17]) == ("/job:worker/task:1", "killed by SIGKILL")


@pytest.mark.thorough
def test_each_workers_statistics_are_an_option_and_what_is_not_shared_says_so(work):
    job = script("""
        model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.0)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        tell(X=X, loss=model.train_on_batch(X, X), variance=model.get_weights()[3])
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(X, X, verbose=0)
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(X))
            tape.gradient(loss, model.trainable_variables)
    """)
    run = work.launch(SHARED + "batch_statistics: worker", job).ends()
    found = json.loads(run.stdout)
    halves = np.array(found["X"]).reshape(2, 12, 3)
    normalised = (halves - halves.mean(1, keepdims=True)) / np.sqrt(halves.var(1, keepdims=True) + 1e-3)
    assert found["loss"] == pytest.approx(np.mean((normalised - halves) ** 2), rel=1e-4)
    assert found["variance"] == pytest.approx(halves.var(1).mean(0), rel=1e-4)
    assert "is not shared: with run_eagerly it has no graph" in run.stderr
    assert run.stderr.count("@tf.function") == 1


@pytest.mark.exhaustive
def test_the_example_of_a_custom_loop(work):
    run = work.command("--out", work.path / "run0", "-n", 2, JOBS / "custom_loop.py").ends()
    assert float(run.stdout.split()[-1]) > 0.9
    assert run.report["sharing"]["shared_share"] > 0.95
    assert row(run.report["steps"], name="train_step()")["count"] > 10


@pytest.mark.thorough
def test_a_notebook_leads_its_workers(work):
    in_jupyter(work, 2)
