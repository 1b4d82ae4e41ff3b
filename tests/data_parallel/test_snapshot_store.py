"""A snapshot's way from the lead to the run folder and back, with no processes between them."""

import os
import random

import pytest

from launcher.records import protocol
from launcher.run_folder import RunFolder
from launcher.supervisor.snapshots import Snapshots
from launcher.task.workers.snapshot_store import SnapshotStore


class Lead:
    """A lead's channel and store. `seen_as` gives the path on the lead's host for one of the launcher's."""

    connected = True

    def __init__(self, folder, seen_as=lambda path: path):
        self.handlers, self.warnings, self.bytes_sent = {}, [], 0
        self.launcher, self.seen_as = Snapshots(folder), seen_as
        self.store = SnapshotStore(self, self.warnings.append, has_earlier=True)

    def send(self, message):
        self.bytes_sent += len(message.data)
        self.launcher.take(protocol.decode(protocol.encode(message)), self.hear)

    def hear(self, answer):
        if isinstance(answer, protocol.SaveSnapshot) and answer.path:
            answer.path = self.seen_as(answer.path)
        self.handlers[type(answer)](answer)

    def save(self, encode):
        self.store.save(1, encode, 0)
        self.store.flush()


def in_an_overlay(path):
    """The file is there, but what is written to it goes elsewhere."""
    return os.devnull


DISKS = {"shared": lambda path: path, "its own": lambda path: f"/nowhere{path}", "overlay": in_an_overlay}


@pytest.mark.parametrize("disk", DISKS)
@pytest.mark.parametrize("lengths", [[10], [1 << 20], [5, (2 << 20) + 3, 0, 7]])
def test_a_snapshot_comes_back_whole_and_passes_the_agent_only_without_a_shared_disk(tmp_path, disk, lengths):
    parts = list(map(random.Random(0).randbytes, lengths))
    lead = Lead(folder := RunFolder(tmp_path), DISKS[disk])
    lead.save(lambda: [b"an earlier and longer one" * 200_000])
    lead.bytes_sent = 0
    lead.save(lambda: parts)
    assert lead.bytes_sent == (0 if disk == "shared" else sum(lengths))
    assert (lead.store.load(1), lead.warnings) == (b"".join(parts), [])
    assert [path.name for path in folder.snapshots.iterdir()] == ["fit-1.msgpack"]


@pytest.mark.parametrize("disk", DISKS)
def test_a_snapshot_that_breaks_off_leaves_the_last_one_and_nothing_else(tmp_path, disk):
    def breaking():
        yield bytes(3 << 20)
        raise MemoryError

    lead = Lead(folder := RunFolder(tmp_path), DISKS[disk])
    lead.save(lambda: [b"whole"])
    lead.save(breaking)
    assert lead.store.load(1) == b"whole"
    assert ["could not be kept (MemoryError())" in each for each in lead.warnings] == [True]
    lead.launcher.close(are_needed=True)
    assert [path.name for path in folder.snapshots.iterdir()] == ["fit-1.msgpack"]


def test_a_snapshot_follows_a_run_folder_that_is_renamed_meanwhile(tmp_path):
    def renaming():
        yield b"before, "
        folder.path.rename(tmp_path / "renamed")
        yield b"after"

    (tmp_path / "run").mkdir()
    (folder := RunFolder(tmp_path / "run")).follow()
    (lead := Lead(folder)).save(renaming)
    assert (lead.store.load(1), lead.warnings, lead.bytes_sent) == (b"before, after", [], 0)


def test_a_lead_that_was_cut_off_cannot_write_into_its_successors_snapshot(tmp_path):
    paths = []
    lead = Lead(RunFolder(tmp_path), lambda path: paths.append(path) or path)
    lead.send(protocol.SaveSnapshot(1, 0))
    lead.store._saved.get()
    with open(paths[0], "r+b") as of_the_old_lead:
        lead.save(lambda: [b"new"])
        of_the_old_lead.write(b"old")
    assert lead.store.load(1) == b"new"
