"""What a snapshot keeps of callbacks. Each script runs whole, and again from the middle in a new module."""

import os
import sys
import textwrap
import types

import keras
import numpy as np
import pytest

from launcher.internals.keras3 import KerasAdapter
from launcher.task.keras.callback_state import CallbackStates

PRELUDE = """
import collections, csv, dataclasses, functools, random, types
import keras, numpy as np, tensorflow as tf
Callback = keras.callbacks.Callback
each_epoch = lambda call: keras.callbacks.LambdaCallback(on_epoch_end=call)
def made():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
model, handlers, read = made(), [], lambda: None
"""
SCRIPTS = {
    "a global list": """
        losses = []
        callbacks, result = [each_epoch(lambda epoch, _: losses.append(epoch))], lambda: losses
    """,
    "globals that a helper function assigns": """
        best = 0
        def keep(score):
            global best, best_epoch
            if score > best:
                best, best_epoch = score, score + 100
        class Keeper(Callback):
            def on_epoch_end(self, epoch, logs):
                keep([3, 9, 1, 2][epoch])
        callbacks, result = [Keeper()], lambda: [best, best_epoch]
    """,
    "a closure, a default and a partial": """
        def main():
            total, seen, counts = 0, [], collections.Counter()
            def count(counts, epoch, logs, seen=seen):
                nonlocal total
                total += epoch
                seen.append(epoch)
                counts[epoch % 2] += 1
            return [each_epoch(functools.partial(count, counts))], lambda: [total, seen, counts]
        callbacks, result = main()
    """,
    "a helper object, its method and a class attribute": """
        @dataclasses.dataclass
        class Meter:
            total: float = 0
            calls = []
            def add(self, epoch, logs):
                self.total += epoch
                Meter.calls.append(epoch)
        meter = Meter()
        callbacks, result = [each_epoch(meter.add)], lambda: [meter.total, Meter.calls]
    """,
    "an array, and a list inside a dict that the script holds too": """
        scores, curves = np.zeros(4), {"train": {"loss": []}}
        same_scores, loss = scores, curves["train"]["loss"]
        def note(epoch, logs):
            scores[epoch] = epoch + 1
            curves["train"]["loss"].append(epoch)
        callbacks, result = [each_epoch(note)], lambda: [same_scores, loss]
    """,
    "a list that was replaced, and whose first value the script still needs": """
        first = [1, 2]
        best, state = first, {"best": first}
        def note(epoch, logs):
            global best
            if epoch < 2:
                best = state["best"] = [epoch]
        callbacks, result = [each_epoch(note)], lambda: [first, best, state]
    """,
    "averaged weights in variables, a second model and a metric": """
        class Average(Callback):
            def __init__(self):
                self.sums = [tf.Variable(0.0), keras.Variable(0.0)]
                self.copy, self.mean = made(), keras.metrics.Mean()
            def on_epoch_end(self, epoch, logs):
                for each in [*self.sums, *self.copy.weights]:
                    each.assign_add(tf.ones(each.shape) * epoch)
                self.mean.update_state(epoch)
        callbacks = [own := Average()]
        result = lambda: [each.numpy() for each in [*own.sums, *own.copy.weights, own.mean.result()]]
    """,
    "values on the model": """
        model.scores, model.by_epoch = [], {}
        class Own(Callback):
            def on_epoch_end(self, epoch, logs):
                self.model.scores.append(epoch)
                self.model.by_epoch[str(epoch)] = self.model.total = getattr(self.model, "total", 0) + epoch
        callbacks, result = [Own()], lambda: [list(model.scores), dict(model.by_epoch), model.total]
    """,
    "random generators": """
        dice, draws = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)], []
        callbacks = [each_epoch(lambda *_: draws.extend(each.random() for each in dice))]
        result = lambda: draws
    """,
    "files that the script keeps open": """
        log, table = open("log.txt", "w+", encoding="utf-16"), open("table.csv", "w", newline="")
        writer = csv.DictWriter(table, ["epoch"])
        writer.writeheader()
        def write(epoch, logs):
            log.write(f"é{epoch}\\n")
            writer.writerow({"epoch": epoch})
        callbacks = [each_epoch(write)]
        def result():
            log.close(), table.close()
            return [open(each.name, "rb").read() for each in (log, table)]
    """,
    "large weights, beside large data and objects that raise when they are looked at": """
        import weakref
        with tf.Graph().as_default():
            odd = [tf.zeros([2]), tf.compat.v1.placeholder(tf.float32), weakref.proxy(Callback())]
        odd.append(odd)
        best, held = None, {"data": np.zeros(10**7), "seen": []}
        def keep(epoch, logs):
            global best
            held["seen"].append(len(odd))
            best = np.full(10**7, 7.0) if epoch == 1 else best
        callbacks, result = [each_epoch(keep)], lambda: [best.sum(), held["seen"]]
    """,
    "the place of a generator, which is ahead when the snapshot is taken": """
        place, seen = 0, []
        def read():
            global place
            place += 1
        callbacks, result = [each_epoch(lambda *_: seen.append(place))], lambda: seen
    """,
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(text):
        monkeypatch.setitem(sys.modules, "job", module := types.ModuleType("job"))
        module.__file__ = os.path.abspath("job.py")
        exec(compile(PRELUDE + textwrap.dedent(text), module.__file__, "exec"), vars(module))
        for each in module.callbacks:
            each.set_model(module.model)
        return module, CallbackStates(KerasAdapter(keras), module.model, module.callbacks)

    return start


def train(script, epochs):
    for epoch in epochs:
        script.read()
        for each in script.callbacks:
            each.on_epoch_end(epoch, {})


@pytest.mark.releases
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_that_is_lost_twice_ends_as_with_no_fault(start, name):
    script, _ = start(SCRIPTS[name])
    train(script, range(4))
    wanted, changes = script.result(), None
    for begin, end in ((0, 2), (2, 3), (3, 4)):
        script, states = start(SCRIPTS[name])
        for _ in range(begin):
            script.read()
        assert not changes or states.restore(changes) == []
        train(script, range(begin, end))
        script.read()
        changes, found = states.changes([]), script.result()
    np.testing.assert_equal(found, wanted)


def test_a_dict_keeps_its_order_though_the_epoch_has_begun_again(start):
    text = """
        seen = {}
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: seen.update({epoch: 1}))]
    """
    script, states = start(text)
    for epoch in range(3):
        script.callbacks[0].on_epoch_begin(epoch, {})
    changes = states.changes([])
    script, states = start(text)
    with states.called_while_skipping():
        script.callbacks[0].on_epoch_begin(2, {})
    states.restore(changes)
    assert list(script.seen) == [0, 1, 2]


def test_only_changes_are_kept_and_never_the_flags_of_a_signal_handler(start):
    script, states = start("""
        data, weights, is_told, state, epochs = np.ones(100), model.weights, False, {}, []
        shared = open("of_all_runs.txt", "a")
        class Own(Callback):
            def handle(self, *_):
                global is_told
                self.stops = is_told = state["stop"] = self.count > 0
            def on_epoch_end(self, epoch, logs):
                self.count, _ = 1, (data, is_told, state, shared.write("more"), shared.flush())
                weights[0].assign_add([[1.0]])
                epochs.append(epoch)
        callbacks = [Own()]
    """)
    train(script, [0])
    script.callbacks[0].handle()
    assert [sorted(each) for each in states.changes([script.callbacks[0].handle])] == [
        ["=count", "job.\0epochs"]
    ]
    script.shared.close()


def test_an_object_that_is_made_during_training_is_named_as_lost(start):
    text = """
        class Late(Callback):
            def on_epoch_end(self, epoch, logs):
                self.average = tf.Variable(1.0)
        callbacks = [Late()]
    """
    script, states = start(text)
    train(script, [0])
    changes = states.changes([])
    script, states = start(text)
    assert states.restore(changes) == ["average"]
    assert not hasattr(script.callbacks[0], "average")
