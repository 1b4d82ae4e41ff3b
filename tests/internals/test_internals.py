"""The contract of `internals/table.py`. On a new release of TensorFlow or Keras, this names what broke."""

import ast
import contextlib
import ctypes
import importlib
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context

import launcher
from launcher.internals import collectives, datasets, graphs, hooks, keras3, names, table, variables
from launcher.internals import tensorflow as internals
from launcher.internals.names import Feature, MissingError, Name
from launcher.internals.plain_view import PlainView
from launcher.internals.tf_keras import TfKerasAdapter
from launcher.task import awareness, features, spinning, stacks, threads
from launcher.task import keras as in_keras
from launcher.task.joining import chief, contexts, coordinators, servers, slurm
from launcher.task.joining import sessions as joining_sessions
from launcher.task.keras import fusing, sources, timing
from launcher.task.placing import Placing
from launcher.task.tracing import functions, inputs, scheduled
from launcher.task.tracing.profiler import Profiler
from launcher.task.tracing.sessions import SessionTimer
from launcher.task.workers import implicit, leading, own_loops, vocabularies
from launcher.task.workers.membership import Membership
from launcher.task.workers.seeds import SharedSeeds

releases = pytest.mark.releases  # Not on those of tf-keras, which the oldest release is installed without.
SOURCE = Path(launcher.__file__).parent
ANY = mock.MagicMock()
Dataset, v1 = tf.data.Dataset, tf.compat.v1
X, Y = np.ones((10, 3), "float32"), np.ones((10, 1), "float32")
FEATURES = [pytest.param(name, marks=[] if "TF_KERAS" in name else releases) for name in table.FEATURES]
BOTH = [pytest.param("keras", marks=releases), "tf_keras"]


def adapter_of(package):
    return (keras3.KerasAdapter if package == "keras" else TfKerasAdapter)(importlib.import_module(package))


def compiled(package, **options):
    own = importlib.import_module(package)
    model = own.Sequential([own.Input((3,)), own.layers.Dense(1)])
    model.compile("adam", "mse", **options)
    return model


@contextlib.contextmanager
def calls_of(name):
    """The positional arguments of each call, with what the call returned."""
    calls = []

    def note(original, *args, **kwargs):
        calls.append((args, result := original(*args, **kwargs)))
        return result

    with hooks.temporary():
        name.around(note)
        yield calls


# The table against the release, and against our own code.


@pytest.mark.parametrize("feature", FEATURES)
def test_the_release_has_every_name(feature):
    table.FEATURES[feature].check()


def _share(package):
    in_keras._install_sharing(adapter_of(package), None)
    in_keras._install_sharing(adapter_of(package), ANY)


def _placing():
    return Placing(mock.MagicMock(cluster={"local": ["localhost:1"]}, placement=None), ANY, ANY, ANY)


INSTALLERS = {
    "IMPLICIT_JOINING": lambda: implicit._install(ANY, []),
    "OWN_SERVERS": lambda: servers.install(ANY, ANY, []),
    "EVERY_WORKER": lambda: Membership.install(ANY),
    "VOCABULARIES": vocabularies.install,
    "LEADING": leading.install.__wrapped__,
    "SESSION_STEPS": lambda: SessionTimer.install(ANY),
    "FUNCTION_STEPS": lambda: functions.install(ANY),
    "SCHEDULED_STEPS": lambda: scheduled.install(ANY),
    "INPUT_WAITS": lambda: inputs.install(ANY),
    "PROFILING": lambda: Profiler.install(ANY),
    "SESSION_JOINING": lambda: joining_sessions.install(ANY),
    "EAGER_JOINING": lambda: contexts.install(ANY, ANY),
    "SLURM_RESOLVER": slurm.install,
    "WAITING_FOR_CHIEF": chief.install,
    "COORDINATOR_EXIT": coordinators.install,
    "NO_SPINNING": spinning.install,
    "SEEDS": lambda: SharedSeeds.install(mock.Mock(_seed=1)),
    "OWN_LOOPS": lambda: own_loops.install(ANY),
    "DEVICE_SUMS": lambda: leading.Leading.enable_devices_at_first_op(ANY),
    "PLACED_STEPS": lambda: _placing().watch.install(),
    "PLACING": lambda: _placing()._install_hooks(),
    "PLACING_KERAS": lambda: _placing()._install_keras_hooks(),
    "AWARENESS": lambda: awareness._watch_tensorflow(ANY),
    "KERAS_SHARING": lambda: _share("keras"),
    "KERAS_TIMING": lambda: timing.install(adapter_of("keras"), ANY, ANY),
    "TF_KERAS_SHARING": lambda: _share("tf_keras"),
    "TF_KERAS_TIMING": lambda: timing.install(adapter_of("tf_keras"), ANY, ANY),
    "PLAIN_VIEW": lambda: PlainView(ANY)._install(),
    "SEEDED_SHUFFLES": lambda: sources.shuffled_by(0, []).__enter__(),
    "FUSED_UPDATES": lambda: fusing.install(adapter_of("keras")),
    "PORTABLE_EXPORT": lambda: importlib.import_module("launcher.recurrent.exporting")._install_hooks(),
    "PLACED_LAYERS": lambda: importlib.import_module("launcher.recurrent.keras_variables")._install_hooks(),
}


def _definition(pair):
    """The table may name an inherited method by its public subclass."""
    owner, name = pair
    return next((each for each in getattr(owner, "__mro__", ()) if name in vars(each)), owner), name


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_patches_just_what_the_table_says(feature):
    listed = {(name.owner, name.attribute) for name in table.FEATURES[feature].patches}
    importlib.import_module("launcher.recurrent.keras_variables")
    environment = {"TF_CONFIG": json.dumps({"cluster": {}})}
    with mock.patch.object(hooks, "replace") as replace, mock.patch.dict("os.environ", environment):
        INSTALLERS.get(feature, list)()
    patched = {call.args[:2] for call in replace.call_args_list}
    if feature == "FUSED_UPDATES":  # Each optimiser has its own.
        patched = {each for each in patched if keras.optimizers.Optimizer not in each[0].__mro__[1:]}
    assert set(map(_definition, patched)) == set(map(_definition, listed))


def _private_words(tree):
    """What ruff lets pass: a private attribute in a string, and a class that is known by its name."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(args=[_, ast.Constant(str(word)), *_]) if re.fullmatch(r"_(?!exit)[a-z]\w*", word):
                if re.search(r"(attr|around|replace)$", ast.unparse(node.func)):
                    yield word
            case ast.Compare(left=ast.Attribute(ast.Call(ast.Name("type")), "__name__"), comparators=[other]):
                if isinstance(other, ast.Constant):
                    yield other.value


def test_no_other_package_names_a_private_attribute_or_a_class_in_a_string():
    texts = {path: path.read_text() for path in SOURCE.rglob("*.py") if path.parent.name != "internals"}
    trees = {path: ast.parse(text) for path, text in texts.items() if re.search(r'"_[a-z]|\.__name__', text)}
    assert not [(path.name, word) for path, tree in trees.items() for word in _private_words(tree)]


def test_the_table_has_every_private_name_that_internals_uses():
    entries = (name for each in table.FEATURES.values() for name in (*each.patches, *each.uses))
    listed = {word for name in entries for word in re.split("[:.]", name.path)}
    used = set()
    for path in (SOURCE / "internals").glob("*.py"):
        used.update(_private_words(tree := ast.parse(path.read_text())))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.update(re.findall(r"^_[A-Za-z]\w*", node.attr))
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("tensorflow"):
                used.update(each.name for each in node.names)
    assert used - listed == set()


def test_a_check_names_all_that_differs_and_then_nothing_is_patched():
    given = [
        Name("json:loads", "s"),
        Name("json:dumps", "text"),
        Name("json:_gone"),
        Name("json.gone:loads"),
        Name("json:JSONDecoder.strict", is_in_code=True),
        Name("json:JSONDecoder._lax", is_in_code=True),
        Name("json:_later", since=(99,)),
    ]
    with pytest.raises(MissingError) as raised:
        Feature("results", "", given).install(pytest.fail)
    assert str(raised.value).split("; ") == [
        "json:dumps no longer takes (text)",
        "json:_gone is gone",
        "json.gone:loads is gone",
        "json:JSONDecoder._lax is gone",
    ]


def test_features_are_installed_in_the_tables_order_and_only_timing_may_be_left_out():
    channel, order = mock.Mock(), []
    given = [table.DEVICE_SUMS, table.FUNCTION_STEPS, table.LEADING]
    features.install(channel, [(each, lambda each=each: order.append(each)) for each in given])
    assert order == given[::-1]
    features.install(channel, [(table.INPUT_WAITS, lambda: tf.gone)])
    assert channel.send.call_args.args[0].text.startswith("waiting for input is not timed, because")
    with pytest.raises(MissingError, match="steps cannot be shared"):
        features.install(channel, [(table.LEADING, lambda: tf.gone)])


@pytest.mark.parametrize("word", ["_initial_epoch", "_num_batches", "_use_cached_eval_dataset"])
def test_a_keras_that_has_renamed_an_attribute_is_refused_before_anything_is_shared(word):
    mentions = names._mentions
    with (
        mock.patch.object(names, "_mentions", lambda code, wanted: wanted != word and mentions(code, wanted)),
        mock.patch.object(leading, "active", ANY),
        hooks.temporary(),
    ):
        in_keras._share_or_refuse(adapter_of("keras"), None)
        with pytest.raises(RuntimeError, match=f"cannot train on several workers: .*{word} is gone"):
            compiled("keras").fit(X, Y)


# Each private function that we wrap is still called by the public one.


def _call_function():
    return tf.function(lambda x: x + 1)(tf.constant(1))


def _in_session(action):
    with tf.Graph().as_default(), v1.Session() as session:
        action(session, v1.Variable(1.0).initializer)


def _save_twice(folder):
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(1)), folder, max_to_keep=1)
    manager.save()
    manager.save()


def _make_in_function():
    made = []

    def body():
        made.extend([] if made else [tf.Variable(1.0)])
        with tf.device("CPU:0"), tf.name_scope("scope"):
            return made[0] + 1

    tf.function(body, autograph=False)()


def _save_session(folder):
    def save(session, initializer):
        session.run(initializer)
        v1.saved_model.Builder(f"{folder}/model").add_meta_graph_and_variables(session, ["serve"])

    _in_session(save)


def _wait_for_chief(_):
    with tf.Graph().as_default():
        v1.train.WorkerSessionCreator().create_session().close()


def _defer_variable(_):
    with keras.StatelessScope():
        keras.Variable("zeros", shape=(2,))


def _back_up(folder):
    backup = keras.callbacks.BackupAndRestore(f"{folder}/backup")
    compiled("keras").fit(X, Y, verbose=0, callbacks=[backup])


def _update(_):
    keras.optimizers.Adam().apply([tf.ones(2)], [keras.Variable(np.ones(2, "float32"))])


CALLERS = {
    "ENSURE_INITIALIZED": lambda _: tf.add(1, 1),
    "CALL_FUNCTION": lambda _: _call_function(),
    "CALL_FLAT": lambda _: _call_function(),
    "FINISH_FUNCTION": lambda _: _call_function(),
    "MAKE_SESSION": lambda _: _in_session(v1.Session.run),
    "SESSION_RUN": lambda _: _in_session(v1.Session.run),
    "SESSION_RUN_FLAT": lambda _: _in_session(v1.Session.run),
    "EXTEND_GRAPH": lambda _: _in_session(v1.Session.run),
    "MAKE_CALLABLE": lambda _: _in_session(v1.Session.make_callable),
    "LIST_DEVICES": lambda _: _in_session(lambda session, _: session.list_devices()),
    "WAIT_FOR_SESSION": _wait_for_chief,
    "SAVE_CHECKPOINT": _save_twice,
    "WRITE_CHECKPOINT": _save_twice,
    "RECORD_CHECKPOINT": _save_twice,
    "DELETE_CHECKPOINT": _save_twice,
    "SHUFFLE_OP": lambda _: Dataset.range(3).shuffle(3),
    "DATASET_SEED": lambda _: Dataset.range(3).shuffle(3),
    "TRACE_INPUT_FUNCTION": lambda _: Dataset.range(3).map(tf.negative),
    "NEXT_BATCH": lambda _: next(iter(Dataset.range(3))),
    "NEXT_OPTIONAL_BATCH": lambda _: iter(Dataset.range(3)).get_next_as_optional(),
    "MAKE_VARIABLE": lambda _: tf.Variable(1),
    "MAKE_LIFTED_VARIABLE": lambda _: _make_in_function(),
    "UNIQUE_NAME": lambda _: _make_in_function(),
    "GRAPH_DEVICE": lambda _: _make_in_function(),
    "MAKE_STRATEGY": lambda _: tf.distribute.OneDeviceStrategy("CPU:0"),
    "AS_GRAPH_DEF": lambda folder: tf.saved_model.save(tf.Module(), folder),
    "BUILD_META_GRAPH": lambda folder: tf.saved_model.save(tf.Module(), folder),
    "ADD_META_GRAPH": _save_session,
    "INITIALIZE_KERAS_VARIABLE": lambda _: keras.Variable(X),
    "DEFERRED_INITIALIZE": _defer_variable,
    "AUTO_JIT_COMPILE": lambda _: compiled("keras"),
    "COLOCATE_VARIABLES": _update,
    "UPDATE_VARIABLES": _update,
    "KERAS_MAKEDIRS": _back_up,
    "KERAS_OPEN_FILE": _back_up,
}


@releases
@pytest.mark.parametrize("name", CALLERS)
def test_the_public_call_goes_through_the_function_that_we_wrap(name, tmp_path):
    with calls_of(getattr(table, name)) as calls:
        CALLERS[name](str(tmp_path))
    assert calls


@pytest.mark.parametrize("package", BOTH)
def test_every_way_to_save_a_model_goes_through_a_saver_with_its_path(package, tmp_path):
    model, own = compiled(package), importlib.import_module(package)
    files = "a.keras", "b.h5", "c.weights.h5", "d.keras"
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(calls_of(saver)) for saver in adapter_of(package).savers]
        model.save(str(tmp_path / files[0]))
        model.save(str(tmp_path / files[1]))
        model.save_weights(str(tmp_path / files[2]))
        own.models.save_model(model, str(tmp_path / files[3]))
    assert {Path(args[1]).name for each in calls for args, _ in each} == set(files)


@releases
@pytest.mark.parametrize("join", ["set_server_def", "enable_collective_ops"])
def test_a_context_hands_its_cluster_to_our_hook_before_it_opens_a_port(join):
    def stop(_, server):
        raise InterruptedError(server.job_name)

    own, cluster = context.Context(), tf.train.ClusterSpec({"worker": ["localhost:1"]}).as_cluster_def()
    with hooks.temporary(), pytest.raises(InterruptedError, match="worker"):
        contexts.around_joining(stop)
        getattr(own, join)(tf.train.ServerDef(cluster=cluster, job_name="worker"))
        own.ensure_initialized()


# Each private attribute still means what we think. The tests of partition/, collectives/ and pipelines, which
# also run on each release, do this for the shared step.


@releases
def test_a_new_context_is_configured_through_its_config_and_as_a_strategy_would():
    own = context.Context()
    collectives.configure_as_strategy(own, {"worker": ["localhost:1", "localhost:2"]}, "worker", 1)
    config = own._collective_ops_server_def.default_session_config
    assert config.experimental.collective_group_leader == "/job:worker/replica:0/task:0"
    assert config.device_filters == ["/job:worker/task:1"]
    with hooks.temporary():
        spinning.install()
        assert own.config.experimental.disable_thread_spinning


@releases
def test_ops_are_numbered_and_can_be_moved_and_rewired():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        one, two = tf.constant(1.0), tf.constant(2.0)
        total = one + one
        assert (graphs.op_number(one.op), graphs.op_number(total.op)) == (1, graph.version)
        graphs.set_device(total.op, "/device:CPU:0")
        graphs.replace_input(total.op, 1, two)
        with graphs.locked(graph):
            assert total.device == "/device:CPU:0"
        assert session.run(total) == 3
        for is_resource in (True, False):
            op = v1.Variable(one, use_resource=is_resource).initializer
            assert graphs.takes_variables(op) == [True, False]
        assert graphs.is_stateful(tf.raw_ops.Timestamp().op) and not graphs.is_stateful(total.op)
    assert graphs.is_eager(tf.constant(1)) and not graphs.is_eager(one)


@releases
def test_a_function_shows_its_name_its_compiler_its_captures_and_its_inner_graphs():
    weight = tf.Variable(2.0)

    def step(x):
        with tf.GradientTape() as tape:
            y = tf.cond(x > 0, lambda: x * weight, lambda: x)
            y = tf.while_loop(lambda y: y < 9, lambda y: [y * weight], [y])[0]
        return tape.gradient(y, weight)

    with calls_of(table.FINISH_FUNCTION) as calls:
        concrete = (function := tf.function(step)).get_concrete_function(tf.constant(1.0))
    blocks = {args[1] for args, _ in calls} - {concrete.graph}
    assert all(map(graphs.is_control_flow, blocks))
    assert {graphs.forward_graph(each) in blocks for each in blocks} == {True, False}
    assert not graphs.is_control_flow(concrete.graph)
    branch = next(op for op in concrete.graph.get_operations() if op.type.endswith("If"))
    assert graphs.called(concrete.graph, branch.get_attr("then_branch").name) in blocks
    assert graphs.is_captured(weight.handle, concrete.graph)
    assert (graphs.function_name(function), graphs.has_jit_compile(concrete)) == ("step", False)
    by_xla = tf.function(lambda x: x + 1, jit_compile=True).get_concrete_function(weight)
    assert graphs.has_jit_compile(by_xla)
    assert internals.takes_variables(by_xla) and not internals.takes_variables(concrete)


@releases
def test_a_variable_keeps_its_value_in_a_new_handle_and_graphs_ask_for_that_handle():
    variable = variables.inside_keras(keras.Variable(X))
    old, asked = variables.handle_of(variable), []
    assert variables.is_movable(variable) and variables.has_handle(variable)
    variables.move_here(variable)
    assert variable.handle is not old and (variable.numpy() == X).all()
    with hooks.temporary():
        table.VARIABLE_HANDLE.replace(property(lambda own: asked.append(own) or variables.handle_of(own)))
        tf.function(lambda: variable + 1).get_concrete_function()
    assert asked


@releases
def test_a_function_can_tell_that_it_is_traced_for_a_saved_model(tmp_path):
    module, seen = tf.Module(), []
    module.call = tf.function(
        lambda: seen.append(table.IS_SAVING.get()()) or tf.constant(1), input_signature=[]
    )
    tf.saved_model.save(module, str(tmp_path))
    assert seen == [True] and not table.IS_SAVING.get()()


@releases
def test_a_fixed_callable_runs_what_its_options_fetch():
    with tf.Graph().as_default(), v1.Session() as session:
        options = config_pb2.CallableOptions(fetch=[tf.constant(2).name])
        assert table.MAKE_FIXED_CALLABLE.get()(session, options)() == [2]


@releases
def test_keras_learns_shapes_in_a_scratch_graph():
    seen = []
    layer = type(
        "Probe", (keras.Layer,), {"call": lambda self, x: seen.append(v1.get_default_graph()) or x}
    )()
    layer(keras.Input((3,)))
    assert seen and all(map(graphs.is_scratch, seen))


@releases
def test_a_blocked_call_shows_the_ops_that_it_runs():
    def look(*_):
        calls = [threads.Call(each.frame, each.filename, each.function, 0, 0) for each in inspect.stack(0)]
        raise InterruptedError([kind for kind, _ in stacks._ops_under_way(calls)[0]])

    with hooks.temporary(), pytest.raises(InterruptedError, match="AssignVariableOp"):
        table.EXTEND_GRAPH.around(look)
        _in_session(v1.Session.run)


@releases
def test_what_waits_for_a_chief_or_a_worker():
    with tf.Graph().as_default():
        internals.shorten_recovery_wait(manager := v1.train.SessionManager())
    assert manager._recovery_wait_secs == 1
    module = importlib.import_module(table.PROCESS_CLOSURE.owner.__module__)
    closure = module.Closure(tf.function(lambda: tf.constant(1)), module.cancellation.CancellationManager())
    assert graphs.scheduled_function(closure)() == 1
    assert table.PROCESS_CLOSURE.attribute in module.Worker._process_queue.__code__.co_names


@releases
def test_the_profiler_is_started_through_our_hook_and_has_the_allocators_switches(tmp_path):
    with calls_of(table.PROFILER_SESSION) as calls, tf.profiler.experimental.Profile(str(tmp_path)):
        _call_function()
    assert calls
    assert table.XSPACE.get().FromString(next(tmp_path.rglob("*.xplane.pb")).read_bytes()).planes
    library = ctypes.CDLL(table.PROFILER_SESSION.owner.__file__)
    assert library[table.RECORD_ALLOCATIONS] and library[table.IGNORE_ALLOCATIONS]


@releases
def test_the_stages_of_a_pipeline_are_recognised(tmp_path):
    (path := tmp_path / "lines").write_text("a\n")
    rows = Dataset.zip(Dataset.range(4), Dataset.from_tensor_slices(X), Dataset.from_tensors(1)).shuffle(4)
    rows = (
        rows.map(lambda *each: each[0], 2).flat_map(Dataset.range).interleave(Dataset.range).skip(1).take(3)
    )
    rows = rows.batch(2).padded_batch(2).prefetch(1).with_options(tf.data.Options())
    assert datasets.starts_afresh(rows.apply(tf.data.experimental.assert_cardinality(1)))
    assert datasets.starts_afresh(tf.data.TextLineDataset(str(path)))
    assert datasets.starts_afresh(tf.data.TFRecordDataset(str(path)))
    assert datasets.has_shard(rows.shard(2, 0).batch(1)) and not datasets.has_shard(rows)


@pytest.mark.parametrize("package", BOTH)
def test_fit_reads_the_input_and_the_first_epoch_that_we_give_it(package):
    adapter, model = adapter_of(package), compiled(package)
    ours = keras3.Input(Dataset.from_tensor_slices((X, Y)).batch(2), 5)
    adapter_calls = []
    first_epoch = mock.Mock(side_effect=lambda own: (2, own[1]) if adapter.is_legacy else 2)
    begin = adapter.keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: adapter.broadcast_first_epoch(model, first_epoch)
    )
    with hooks.temporary():
        adapter.substitute_input(lambda make, x, steps: adapter_calls.append((make().length, x)) or ours)
        adapter.broadcast_progress(first_epoch)
        assert not adapter.is_built(model.optimizer)
        history = model.fit(X, Y, batch_size=10, epochs=3, verbose=0, callbacks=[begin])
    assert adapter_calls[0][0] == 1 and adapter_calls[0][1] is X
    assert (history.epoch, history.params["steps"], int(model.optimizer.iterations.numpy())) == ([2], 5, 5)
    assert adapter.is_built(model.optimizer)
    assert float(tf.convert_to_tensor(adapter.loss_tracker(model).count)) == len(X)
    adapter.forget_backup(model)
    assert model.fit(X, Y, verbose=0).epoch == [0]


@pytest.mark.parametrize("package", BOTH)
def test_fit_marks_its_validation_and_traces_for_the_rows_that_we_expect(package):
    adapter, model, rows, marks = adapter_of(package), compiled(package), set(), []
    step, evaluate = model.train_step, model.evaluate
    model.train_step = lambda data: rows.add(data[0].shape[0]) or step(data)
    model.evaluate = lambda **given: marks.append(keras3.is_validation(given)) or evaluate(**given)
    data = Dataset.from_tensor_slices((X, Y)).batch(5)
    model.fit(data, validation_data=data, verbose=0)
    assert marks == [True]
    assert (None not in rows) == adapter.knows_rows(model, "train")


@pytest.mark.parametrize("package", BOTH)
def test_a_models_state_steps_and_strategy_are_found(package):
    adapter, model = adapter_of(package), compiled(package, steps_per_execution=2)
    assert adapter.steps_per_execution(model) == 2
    assert "loss" in tf.function(adapter.step_function(model, "train"))((tf.constant(X), tf.constant(Y)))
    found = adapter.variables(model)
    assert {owner for owner, _ in found} == {"", "metrics", "optimizer"}
    assert any("learning_rate" in each.name for each in found.values())
    assert model.layers[-1] in adapter.layers(model) and not keras3.in_strategy(model)
    stopping = adapter.keras.callbacks.EarlyStopping("loss")
    keras3.choose_direction(stopping)
    assert stopping.monitor_op(1, 2) and keras3.is_callback(stopping, "EarlyStopping")
    assert keras3.is_progress_bar(adapter.keras.callbacks.ProgbarLogger())


@releases
def test_in_the_plain_view_a_model_has_no_strategy():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope(), hooks.temporary():
        model, view = compiled("keras"), PlainView(adapter_of("keras"))
        view._install()
        assert keras3.in_strategy(model)
        with view.of(model):
            assert not (tf.distribute.has_strategy() or keras3.in_strategy(model))
            assert not isinstance(model.weights[0].value, tf.distribute.DistributedValues)
            assert model.optimizer._distribution_strategy is tf.distribute.get_strategy()
        assert isinstance(model.weights[0].value, tf.distribute.DistributedValues)


@releases
def test_what_the_recurrent_layers_use():
    barrier = tf.function(lambda x: table.OPTIMIZATION_BARRIER.get()(x)[0], jit_compile=True)
    assert barrier(tf.constant(2.0)) == 2 and table.HAS_ONEDNN.get()() in (True, False)
    assert not table.IS_RECORDING.get()()
    with tf.GradientTape():
        assert table.IS_RECORDING.get()()
