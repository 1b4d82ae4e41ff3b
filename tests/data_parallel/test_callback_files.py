"""The files that callbacks wrote, when the script starts again: gone, replaced, or wanted under new names."""

import argparse
import os
import shutil
from pathlib import Path

import keras
import pytest

from launcher.data_parallel import snapshots
from launcher.internals.keras3 import KerasAdapter
from launcher.task.keras import opened_files, saved_models
from launcher.task.keras.callback_files import CallbackFiles
from launcher.task.keras.callback_state import CallbackStates

Checkpoint = keras.callbacks.ModelCheckpoint
pytestmark = [pytest.mark.releases, pytest.mark.usefixtures("in_folder")]


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    """Replaces the file, as a save does."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path("new").write_text(text)
    os.replace("new", path)


def contents(folder="."):
    return {str(each): each.read_text() for each in Path(folder).rglob("*") if each.is_file()}


class Fit:
    def __init__(self, *callbacks, setting=None):
        own = keras.callbacks.Callback()
        own.setting = setting
        self.files = CallbackFiles()
        self.states = CallbackStates(KerasAdapter(keras), keras.Sequential(), [*callbacks, own])

    def save(self, *paths):
        for path in paths:
            write(path, f"model {Path(path).name}")
            self.files.models.note(path)
        return self

    def snapshot(self, has_finished=True, meanwhile=lambda: None):
        fields = {"format": 1, "identity": {}, "epoch": 0, "step": None, "stops": False, "logs": b""}
        made = snapshots.Snapshot(**fields, variables={}, callbacks=[])
        add_models = self.files.save(made, self.states, has_finished)
        meanwhile()
        add_models()
        return snapshots.decode(b"".join(snapshots.encode(made)))

    def restore(self, snapshot):
        self.files.restore(snapshot, self.states)
        return self


@pytest.mark.parametrize(
    ("setting", "path"),
    [
        (lambda stamp: f"out/{stamp}", "out/{}/a"),
        (lambda stamp: f"./{stamp}/", "{}/a"),
        (lambda stamp: Path(stamp).absolute(), "{}/deep/a"),
        (lambda stamp: stamp, "out/model-{}.a"),
        (lambda stamp: {"run": {"name": stamp}}, "out/{0}/{0}.a"),
        (lambda stamp: argparse.Namespace(out=f"é [{stamp}"), "é [{}/a"),
        (lambda stamp: "out/{epoch:02d}-" + stamp, "out/07-{}"),
    ],
)
def test_files_follow_a_name_that_is_new_at_each_start(setting, path):
    first = Fit(setting=setting("101500")).save(*(path.format("101500") + each for each in "12345"))
    with opened_files.watching(first.files.on_open):
        Path(path.format("101500") + ".png").write_text("plot")
        with open(path.format("101500") + ".log", "a") as log:
            log.write("line")
        Path("unrelated").write_text("stays")
    before = contents()
    second = Fit(setting=setting("101630")).restore(first.snapshot())
    Fit(setting=setting("101745")).restore(second.snapshot())
    stamps = "101500", "101630", "101745"
    assert contents() == {name.replace("101500", each): before[name] for name in before for each in stamps}


def test_files_follow_the_working_folder_unless_the_script_names_them_in_full(monkeypatch):
    fixed = os.path.abspath("first/fixed")
    os.mkdir("first"), os.mkdir("second"), monkeypatch.chdir("first")
    snapshot = Fit(setting=fixed).save("a", f"{fixed}/b").snapshot()
    monkeypatch.chdir("../second")
    Fit(setting=fixed).restore(snapshot)
    assert contents() == {"a": "model a"}


def test_a_short_text_renames_nothing_and_a_link_to_the_old_folder_harms_nothing():
    snapshot = (
        Fit(setting=dict(attempt="1", out="folder")).save(*(f"folder/1{n}" for n in range(5))).snapshot()
    )
    before = contents("folder")
    os.symlink("folder", "linked")
    Fit(setting=dict(attempt="2", out="linked")).restore(snapshot)
    assert contents("folder") == before


def test_only_the_texts_that_are_part_of_a_path_are_stored():
    snapshot = Fit(setting={"out": "folder", "token": "hunter2hunter2"}).save("folder/a").snapshot()
    assert sorted(snapshot.texts.values()) == [os.getcwdb(), os.path.abspath(b"folder")]


def test_the_best_and_latest_models_come_back_to_an_emptied_folder():
    def fit():
        best = Checkpoint("out/best[{epoch}].keras", save_best_only=True)
        return Fit(best, Checkpoint("out/e{epoch}.keras"), Checkpoint("out/last.keras"))

    names = "best[1]", "e1", "last", "best[2]", "e2", "own"
    snapshot = fit().save(*(f"out/{each}.keras" for each in names)).snapshot(has_finished=False)
    shutil.rmtree("out")
    saved_models.check(snapshot, (), has_finished=False)
    fit().restore(snapshot)
    assert contents() == {f"out/{each}.keras": f"model {each}.keras" for each in ("best[2]", "last", "own")}


@pytest.mark.parametrize("parts", [["best"], ["best.index", "best.data-0-of-1", "checkpoint"], ["best/a/b"]])
@pytest.mark.parametrize("has_finished", [False, True])
def test_a_model_that_was_replaced_since_comes_back(parts, has_finished):
    fit = Fit()
    for each in parts:
        write(each, "first")
    fit.files.models.note("best")
    snapshot = fit.snapshot(has_finished, meanwhile=lambda: [write(each, "second") for each in parts])
    saved_models.check(snapshot, (), has_finished=True)
    Fit().restore(snapshot)
    assert contents() == dict.fromkeys(parts, "first")


def test_other_files_come_back_unless_they_are_large_or_others_write_them_too():
    fit = Fit().save("model")
    write("of all runs", "0")
    with opened_files.watching(fit.files.on_open):
        Path("of all runs").write_text(Path("of all runs").read_text() + " 1")
        for name, text in {"plot": "p", "scores": "s", "lock": "", "large": "x" * 17_000_000}.items():
            Path(name).write_text(text)
    os.remove("lock")
    snapshot = fit.snapshot()
    os.remove("plot"), os.remove("model"), write("of all runs", "0 1 2"), write("scores", "a later fold's")
    saved_models.check(snapshot, (), has_finished=True)
    write("large", "a later fold's")
    with pytest.raises(ValueError, match="large, which it saved, has been replaced"):
        saved_models.check(snapshot, (), has_finished=True)
    os.remove("large")
    with pytest.raises(ValueError, match="large, which it saved, is gone"):
        saved_models.check(snapshot, (), has_finished=True)
    Fit().restore(snapshot)
    assert contents() == {"model": "model model", "plot": "p", "scores": "s", "of all runs": "0 1 2"}


def test_a_fit_trains_again_for_a_model_that_was_not_kept():
    snapshot = Fit(Checkpoint("e{epoch}.keras")).save("e1.keras", "own", "b", "c", "d").snapshot()
    write("e1.keras", "another fit's")
    saved_models.check(snapshot, (), has_finished=False)
    for saved_since, has_finished in (((), True), ([os.path.abspath(b"e1.keras")], False)):
        with pytest.raises(ValueError, match=r"e1\.keras, which it saved, has been replaced"):
            saved_models.check(snapshot, saved_since, has_finished)
    os.remove("own")
    with pytest.raises(ValueError, match="own, which it saved, is gone"):
        saved_models.check(snapshot, (), has_finished=True)
