"""Sums as collective ops in a step's graph. With `all_reduce: ring` on CPUs, all of it runs but NCCL."""

import json
import sys
import textwrap

import pytest
import tensorflow as tf
from once_programs import SHARED, WORKER, assert_as_under_python, script
from tensorflow.python.distribute import cross_device_utils
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from launcher.collectives import in_graph
from launcher.collectives.on_devices import DeviceSums
from launcher.data_parallel.step import Step
from launcher.internals.tensorflow import FunctionDef
from launcher.partition.messages import LARGE, Transport

RING = SHARED + "all_reduce: ring\n"
FALLBACK = "sums go through the hosts' memory"
# Inside this block, a sum that calls back into Python fails.
NO_CALLBACKS = """
    from unittest import mock
    no_callbacks = mock.patch("launcher.internals.tensorflow.empty", None)
"""
FIT = """
    model = made(keras.layers.Dense(4, use_bias=False), keras.layers.BatchNormalization())
    def fit():
        return model.fit(X, Y, batch_size=10, epochs=2, shuffle=False, verbose=0).history["loss"]
"""
STRATEGY = """
    from launcher.internals.collectives import asks_for_nccl
    ways = tf.distribute.experimental
    options = ways.CommunicationOptions(implementation=ways.CommunicationImplementation.NCCL)
    if "TF_CONFIG" in os.environ:  # Plain Keras cannot fit under it.
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        assert asks_for_nccl(strategy)
        strategy.scope().__enter__()
"""


def job(*parts):
    return script("".join(map(textwrap.dedent, parts)))


def reductions(graph):
    return [op for op in graph.get_operations() if op.type == "CollectiveReduceV2" and "GPU" in op.device]


def awaited(op):
    return {each for earlier in op.control_inputs for each in (earlier, *awaited(earlier))}


def described(op):
    """All but the keys, and the token. That only makes tracing add the control inputs."""
    attrs = {each.name: op.get_attr(each.name) for each in op.op_def.attr if each.name != "Nordering_token"}
    scalars = [(each.dtype, each.shape.as_list()) for each in op.inputs[1:4]]
    earlier = [at for at, each in enumerate(reductions(op.graph)) if each in awaited(op)]
    return op.device, attrs, op.inputs[0].shape.rank, tf.get_static_value(op.inputs[1]), scalars, earlier


@pytest.mark.releases
def test_for_nccl_the_graph_has_the_ops_and_the_order_of_the_strategys():
    sums, weights = (
        DeviceSums("worker", 1, "GPU", "nccl", 1, 2),
        [tf.Variable(tf.ones([LARGE, 1])) for _ in "abc"],
    )

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(sum(tf.tanh(x @ each) for each in weights))
        return tape.gradient(loss, weights)

    rows = tf.TensorSpec([4, LARGE])
    step = Step(tf.function(gradients).get_concrete_function(rows), Transport(in_graph.all_reduce))
    (lowered,) = map(FunctionDef.FromString, sums.lowered(step.variant((0,), 4).others.library))
    ours = function_def_to_graph(lowered)

    # What the strategy has for each of its devices. It makes its token there, so that must exist at first.
    communication, keys = tf.distribute.experimental, cross_device_utils.CollectiveKeys()
    options = communication.CommunicationOptions(
        implementation=communication.CommunicationImplementation.NCCL
    )
    replica = cross_device_utils.CollectiveReplicaLauncher(
        keys.get_group_key([sums.device]), 2, keys, "CPU:0", options
    )
    replica._device = sums.device
    theirs = tf.function(lambda x: replica.batch_all_reduce([[each] for each in gradients(x)], options))
    wanted = list(map(described, reductions(theirs.get_concrete_function(rows).graph)))

    assert list(map(described, reductions(ours))) == wanted
    assert [each[-1] for each in wanted] == [[], [0], [0, 1]]
    for total in reductions(ours):  # It is used only after a check on the host.
        (user,) = (each for each in total.outputs[0].consumers() if each.type == "Identity")
        assert [(each.type, each.control_inputs) for each in user.control_inputs] == [(total.type, [total])]
    assert "EagerPyFunc" not in {op.type for op in ours.get_operations()}


@pytest.mark.exhaustive
@pytest.mark.releases
def test_steps_sum_in_their_graphs_until_an_error_and_then_on_the_host(work):
    rest = """
        w = tf.Variable([1.0, 2.0, 3.0], dtype=tf.float64)
        signature = [tf.TensorSpec([None, None], tf.float64), tf.TensorSpec([None], tf.int32)]
        @tf.function(input_signature=signature)
        def step(x, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.gather(w, labels) ** 2)
            w.assign_sub(0.1 * tf.convert_to_tensor(tape.gradient(loss, w)))
            for _ in tf.range(3):
                x = tf.tanh(x + tf.reduce_sum(x, 0))
            return tf.reduce_sum(x)
        with no_callbacks:
            before = fit()
            totals = [step(np.float64(X[:4, :width]), [0, 1, 2, 1]) for width in (3, 1, 0, 3)]
        looking = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(5, 1)])
        looking.compile(keras.optimizers.SGD(0.1), "mse")
        try:
            looking.train_on_batch(np.array([0, 1, 2, 7]), Y[:4])
        except tf.errors.InvalidArgumentError:
            tell(before=before, totals=totals, w=w.numpy(), after=fit(), kernel=model.get_weights()[0])
    """
    run = assert_as_under_python(work, RING, job(NO_CALLBACKS, FIT, rest))
    assert run.stderr.count(FALLBACK) == 1 and "an error in a step" in run.stderr
    assert {each["step"] for each in run.events("sharing") if each["bytes_per_step"]} >= {"train", "step()"}


@pytest.mark.exhaustive
def test_a_worker_that_is_lost_among_sums_in_the_graph_changes_no_result(work):
    killing = """
        def kill(batch, logs):
            if batch == 1 and "LAUNCH_ATTEMPT" in os.environ and not killed:
                killed.append(worker().kill())
        killed, callback = [], keras.callbacks.LambdaCallback(on_train_batch_begin=kill)
        model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=[callback])
        tell(losses=fit(), steps=model.optimizer.iterations.numpy())
    """
    run = assert_as_under_python(work, RING + "restarts: 1", job(WORKER, FIT, killing))
    assert run.stderr.count(FALLBACK) == 1 and len(run.events("replaced")) == 1


@pytest.mark.thorough
def test_a_failed_trial_sum_gives_one_notice_and_the_same_result(work):
    breaking = """
        from tensorflow.python.eager import context
        context.context().abort_collective_ops(tf.errors.INTERNAL, "no route")
        tell(losses=fit() + fit())
    """
    run = assert_as_under_python(work, RING.replace("2", "3"), job(FIT, breaking))
    assert run.stderr.count(FALLBACK) == 1 and "a trial sum failed on /job:worker/task:0" in run.stderr
    assert run.report["sharing"]["workers"] == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", ["", STRATEGY], ids=["plain", "strategy"])
def test_a_script_that_runs_on_every_worker_sums_in_its_graph_too(work, start):
    spec = RING.replace("worker: 2", "worker: {tasks: 2, run: script}")
    run = assert_as_under_python(
        work, spec, job(start, NO_CALLBACKS, FIT, "with no_callbacks: tell(losses=fit())")
    )
    assert FALLBACK not in run.stderr and run.report["sharing"]["workers"] == 2


@pytest.mark.exhaustive
def test_a_program_around_its_cluster_keeps_its_variables_and_sums_on_the_host(work):
    leading = """
        import launcher
        with launcher.cluster({"cluster": {"worker": 2}, "data_parallel": True, "all_reduce": "ring"}):
            losses = fit()
        tell(losses=losses + fit())
    """
    texts = job(FIT, "tell(losses=fit() + fit())"), job(FIT, leading)
    plain, run = (work.start([sys.executable, work.write(f"{at}.py", text)]) for at, text in enumerate(texts))
    assert json.loads(run.ends().stdout)["losses"] == pytest.approx(
        json.loads(plain.ends().stdout)["losses"], 1e-4
    )
    assert run.stderr.count(FALLBACK) == 1


@pytest.mark.thorough
def test_xla_is_kept_from_a_model_that_turned_it_off_and_kerass_own_choice_is_no_warning(work):
    choices = """
        def is_fused(late=False, **options):
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1 << 14)])
            model.compile("sgd", "mse", **options)
            if late:
                model.jit_compile = False
            model.train_on_batch(X, Y)
            (step,) = model.train_function._traced._concrete.values()
            return any("_XlaMustCompile" in op.node_def.attr for op in step.graph.get_operations())
        found = [is_fused(), is_fused(jit_compile=False), is_fused(late=True)]
        keras.Model._resolve_auto_jit_compile = lambda _: True  # as where there is a GPU
        model = made(keras.layers.BatchNormalization())
        model.fit(X, Y, validation_data=(X, Y), verbose=0), model.predict(X, verbose=0)
        print(found, model.jit_compile)
    """
    run = work.launch(SHARED, script(choices)).ends()
    assert run.stdout.strip() == "[True, False, False] True"
    assert not run.events("notice")
    assert {"train", "validate", "predict"} <= {each["step"] for each in run.events("sharing")}
