"""Files and checkpoints that several workers save."""

import errno
import os

import pytest

from launcher.task.workers import files


def refuse(monkeypatch, owner, name, code):
    def refused(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(owner, name, refused)


def save(path, text):
    files.write_atomically(str(path), lambda to: files.Path(to).write_text(text))


@pytest.mark.parametrize(
    ("call", "code"),
    [("chmod", errno.EPERM), ("chmod", errno.ENOTSUP), ("replace", errno.EBUSY), ("mkdir", errno.EACCES)],
)
def test_a_save_needs_no_more_than_writing_in_place_does(tmp_path, monkeypatch, call, code):
    refuse(monkeypatch, os, call, code)
    for text in ("first", "second"):
        save(tmp_path / "best.keras", text)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"best.keras": "second"}


def test_a_save_that_cannot_be_moved_is_kept_and_so_is_the_earlier_one(tmp_path, monkeypatch):
    save(tmp_path / "best.keras", "first")
    refuse(monkeypatch, os, "replace", errno.ENOSPC)
    with pytest.raises(OSError, match="What was saved is in"):
        save(tmp_path / "best.keras", "second")
    assert sorted(each.read_text() for each in tmp_path.rglob("best.keras")) == ["first", "second"]


MANAGED = """
    import contextlib, json, os, time
    import tensorflow as tf
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    with %s:
        weight = tf.Variable(0.0)
        # Under a strategy, saving this one is an all-reduce.
        total = tf.Variable(1.0, False, synchronization=tf.VariableSynchronization.ON_READ,
                            aggregation=tf.VariableAggregation.SUM)
    checkpoint = tf.train.Checkpoint(weight=weight, total=total)
    manager = tf.train.CheckpointManager(checkpoint, "kept", max_to_keep=2)
    for step in range(1, 9):
        weight.assign(step)
        time.sleep(0.1 * (step %% 3 == index))
        manager.save(options=tf.train.CheckpointOptions(enable_async=step == 5))
        assert manager.latest_checkpoint == f"kept/ckpt-{step}"
    assert manager.checkpoints == ["kept/ckpt-7", "kept/ckpt-8"]
    assert tf.train.latest_checkpoint("kept") == "kept/ckpt-8"
    weight.assign(0)
    checkpoint.restore(manager.latest_checkpoint)
    assert weight.numpy() == 8
    assert checkpoint.save("plain/a") == tf.train.latest_checkpoint("plain") == "plain/a-9"
    tf.saved_model.save(checkpoint, "exported")
    assert tf.saved_model.load("exported").weight.numpy() == 8
"""


@pytest.mark.exhaustive
@pytest.mark.releases
@pytest.mark.parametrize(
    ("spec", "scope"),
    [
        ("{cluster: {worker: 2}, data_parallel: true}", "contextlib.nullcontext()"),
        ("cluster: {worker: 2}", "tf.distribute.MultiWorkerMirroredStrategy().scope()"),
    ],
    ids=["shared", "strategy"],
)
def test_every_workers_checkpoint_manager_knows_of_every_save(work, spec, scope):
    work.launch(spec, MANAGED % scope).ends()
    names = sorted(each.name.split(".")[0] for each in (work.path / "kept").iterdir())
    assert names == ["checkpoint", "ckpt-7", "ckpt-7", "ckpt-8", "ckpt-8"]
