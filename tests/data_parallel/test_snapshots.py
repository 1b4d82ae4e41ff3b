"""A script that is lost starts again, and each `fit` goes on where it was."""

import collections
import signal
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from once_programs import SHARED, assert_alike, assert_as_under_python, script

from launcher.data_parallel import snapshots
from launcher.internals.keras3 import KerasAdapter
from launcher.task.keras import identity

KILLING = """
    import csv

    def kill_at(*places):
        def call(place):
            attempt = int(os.environ.get("LAUNCH_ATTEMPT", 99))
            if places[attempt : attempt + 1] == (place,):
                from launcher.task.workers import leading
                leading.active.snapshots.flush()
                os.kill(os.getpid(), 9)
        return call
"""
STAGES = """
    kill = kill_at((1, 3, 1), (2, 1, 0))

    class Own(keras.callbacks.Callback):
        def __init__(self, stage):
            self.stage, self.seen, self.draws = stage, [], {}
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch
            self.draws[epoch] = np.random.rand()
        def on_train_batch_end(self, batch, logs=None):
            self.seen.append(float(logs["loss"]))
            kill((self.stage, self.epoch, batch))

    os.makedirs(folder := f"out{'LAUNCH_ATTEMPT' in os.environ}", exist_ok=True)
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24).map(lambda x, y: (tf.tanh(x), y)).batch(7)
    model = made(keras.layers.Dense(4, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2))
    K, found = keras.callbacks, {}
    best = K.ModelCheckpoint(f"{folder}/best.keras", save_best_only=True)
    notes, lowest = open(f"{folder}/notes.txt", "w"), np.inf
    def note(epoch, logs):
        global lowest
        lowest = min(lowest, logs["loss"])
        print(lowest, file=notes, flush=True)
    inputs = [dict(x=X, y=Y, batch_size=7), dict(x=rows), dict(x=rows.repeat(), steps_per_epoch=3)]
    for stage, data in enumerate(inputs):
        model.compile(keras.optimizers.Adam(0.1 / (stage + 1)), "mse", metrics=["mae"])
        own, stopping = Own(stage), K.EarlyStopping(patience=3, restore_best_weights=True)
        callbacks = [best, K.CSVLogger(f"{folder}/log{stage}.csv"), K.ReduceLROnPlateau(patience=1)]
        saving = K.LambdaCallback(on_epoch_end=lambda *_: model.save_weights(f"{folder}/[last].weights.h5"))
        callbacks += [stopping, own, saving, K.LambdaCallback(on_epoch_end=note)]
        history = model.fit(**data, validation_data=(X[:9], Y[:9]), epochs=6, callbacks=callbacks, verbose=0)
        with open(f"{folder}/log{stage}.csv") as file:
            log = [list(map(float, row)) for row in list(csv.reader(file))[1:]]
        own = dict(history.history, seen=own.seen, draws=[*own.draws.values()], log=log, best=stopping.best)
        found |= {f"{name} {stage}": each for name, each in own.items()}
    loaded = keras.models.load_model(best.filepath)
    found["notes"] = np.loadtxt(notes.name)
    tell(**found, kernel=model.get_weights()[0], best=loaded.evaluate(X, Y, verbose=0))
"""


@pytest.mark.releases
@pytest.mark.thorough
def test_stages_with_callbacks_end_as_with_no_fault(work):
    run = assert_as_under_python(work, SHARED + "restarts: 2", script(KILLING) + textwrap.dedent(STAGES))
    assert run.report["attempts"] == 3
    for words in ("fit number 1 had finished", "fit number 2 goes on after", "fit number 3 goes on after"):
        assert words in run.stderr
    assert not (run.folder / ".launch-snapshots").exists()


FOLDS = """
    import glob, tempfile
    kill, K, found = kill_at((1, 2), (2, 2)), keras.callbacks, {}
    os.makedirs(fixed := f"fixed{'LAUNCH_ATTEMPT' in os.environ}", exist_ok=True)
    out = tempfile.mkdtemp(dir=".")

    def draw(epoch, logs):
        np.save(f"{out}/loss{fold}-{epoch}.npy", logs["loss"])
        kill((fold, epoch))

    for fold in range(3):
        model, rows = made(rate=0.01), slice(fold * 8, fold * 8 + 8)
        callbacks = [
            K.ModelCheckpoint(f"{fixed}/best.keras", "loss", save_best_only=True),
            K.ModelCheckpoint(f"{out}/{fold}-{{epoch}}.weights.h5", save_weights_only=True),
            K.BackupAndRestore(f"{fixed}/backup"),
            K.CSVLogger(f"{out}/log.csv", append=True),
            K.LambdaCallback(on_epoch_end=draw),
        ]
        model.fit(X[rows], Y[rows], 4, 4, 0, callbacks)
        model.load_weights(f"{out}/{fold}-1.weights.h5")
        found[f"first {fold}"] = model.get_weights()[0]
        found[f"best {fold}"] = keras.models.load_model(f"{fixed}/best.keras").get_weights()[0]
    losses = [np.load(each) for each in sorted(glob.glob(f"{out}/*.npy"))]
    tell(**found, losses=losses, log=np.loadtxt(f"{out}/log.csv", delimiter=",", skiprows=1, usecols=(0, 1)))
"""


@pytest.mark.releases
@pytest.mark.thorough
def test_folds_find_their_own_files_under_one_name_and_in_a_new_folder(work):
    run = assert_as_under_python(work, SHARED + "restarts: 2", script(KILLING) + textwrap.dedent(FOLDS))
    assert "fit number 2 had finished" in run.stderr
    assert "warning" not in run.stderr
    assert "does not go on" not in run.stderr


UNSEEDED = """
    import keras, numpy as np, os, signal, sys, tensorflow as tf
    x = np.random.default_rng().normal(size=(40, 3)).astype("float32") + float(os.environ.get("SHIFT", 0))
    x = tf.random.shuffle(x + tf.random.normal(x.shape)).numpy()
    assert len({float(tf.random.uniform([], dtype=tf.float64)) for _ in range(2100)}) == 2100
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    def count(batch, logs):
        print(step := int(model.optimizer.iterations.numpy()), flush=True)
        if step == 7 and "STOP" in os.environ:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)  # as at Slurm's time limit
    model.fit(x, x.sum(1), 8, int(sys.argv[1]), 0, [keras.callbacks.LambdaCallback(on_train_batch_end=count)])
    sys.exit(3)
"""


@pytest.mark.thorough
def test_a_signal_saves_the_very_step_and_a_resume_honours_changes(work):
    job = work.write("job.py", UNSEEDED)
    first = work.launch(SHARED, job, 2, env={"STOP": "0"}).ends(69)
    assert signal.SIGTERM.name in first.report["failure"]["reason"]
    spec = work.path / "spec0.yaml"
    longer = work.command("--resume", first.folder, spec, job, 3).ends(3)
    assert list(map(int, longer.stdout.split())) == list(range(8, 16))
    assert "fit number 1 goes on after step 2 of epoch 2" in longer.stderr
    changed = work.command("--resume", first.folder, env={"SHIFT": "1"}).ends(3)
    assert list(map(int, changed.stdout.split())) == list(range(1, 16))
    assert "since there is a change in the data" in changed.stderr


POLITE = """
    import signal

    is_told = False
    def handle(*_):
        global is_told
        is_told = True

    class Polite(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            signal.signal(signal.SIGUSR1, handle)
        def on_train_batch_end(self, batch, logs=None):
            if self.model.optimizer.iterations.numpy() == 5 and os.environ.get("LAUNCH_ATTEMPT") == "0":
                signal.raise_signal(signal.SIGUSR1)
            self.model.stop_training = is_told

    model = made()
    history = model.fit(X, Y, 8, 4, 0, [Polite()], shuffle=False).history
    if is_told:
        sys.exit(3)
    tell(**history, kernel=model.get_weights()[0])
"""


@pytest.mark.thorough
def test_a_fit_that_the_script_stops_on_a_signal_trains_on_when_it_is_resumed(work):
    job = work.write("job.py", script(POLITE))
    plain = work.start([sys.executable, job])
    resumed = assert_alike(plain, work.command("--resume", work.launch(SHARED, job).ends(3).folder))
    assert "goes on after step 2 of epoch 2" in resumed.stderr


def test_trials_that_differ_only_in_a_map_a_schedule_or_a_tuners_values_are_told_apart():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    def trial(noise=0.1, decay=0.5, units=1):
        tuner = keras.callbacks.Callback()
        tuner.trial = SimpleNamespace(hyperparameters=SimpleNamespace(values={"units": units}))
        callbacks = [tuner, keras.callbacks.LearningRateScheduler(lambda _, rate: rate * decay)]
        data = tf.data.Dataset.from_tensor_slices([1.0, 2.0]).map(lambda x: x + noise)
        return identity.of(KerasAdapter(keras), model, {"x": data, "callbacks": callbacks})

    assert trial() == trial()
    assert trial() not in (trial(noise=0.2), trial(decay=0.6), trial(units=2))


def test_a_snapshot_of_format_1_opens():
    data = (Path(__file__).parents[1] / "stored" / "format-1" / "fit-1.msgpack").read_bytes()
    found = snapshots.decode(data)
    assert (found.format, found.epoch, found.step) == (1, 2, None)
    assert found.variables["weights 0"].value().shape == (3, 1)
    assert found.variables["optimizer 0"].value() == 15
    assert snapshots.decode_plain(found.callbacks[-1]["epoch"]) == [0, 1, 2]
    assert snapshots.decode(b"".join(snapshots.encode(found))) == found
    with pytest.raises(ValueError, match="damaged"):
        snapshots.decode(data[:-1])


def test_plain_values_come_back_as_they_were_and_others_are_left_out():
    value = {1: (np.float32(2), {"a", 3}), "b": [collections.deque([1.5], 4), None, b"\xff", float("inf")]}
    found = snapshots.decode_plain(snapshots.encode_plain(value))
    assert repr(found[1][0]) == repr(value[1][0])
    assert (found, found["b"][0].maxlen) == (value, 4)
    array = np.arange(6).reshape(2, 3).T
    assert snapshots.decode_plain(snapshots.encode_plain(array)).tolist() == array.tolist()
    value["b"].append(value)
    assert [snapshots.encode_plain(each) for each in (value, print, np.array(["a"]), 2**70)] == [None] * 4
