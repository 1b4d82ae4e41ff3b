"""Keeping what a trial writes away from the user's files.

Nothing is undone afterwards: the kernel lets no write through in the first place. So a kill leaves nothing
to mend, and what other programs write meanwhile stays. Where a process may mount, `overlay.py` gives a trial
its own view of every disk. Elsewhere it works in a `mirror.py`, and `landlock.py` forbids all other writes.
"""

import contextlib
import fcntl
import os
import shutil
import sys
from pathlib import Path

from launcher.errors import BAD_INPUT
from launcher.records.events import Notice
from launcher.records.protocol import Raised, Spawn
from launcher.task.channel import Channel
from launcher.task.isolation import landlock, mirror, overlay, trackers
from launcher.text import encodable

_MIRRORED = "mirror"
_LIMITED = (
    "trials may not mount here, so they work in a mirror of your files, and cannot write to an absolute "
    "path unless it is an argument"
)
_NEEDS = (
    "Trials need Linux 5.12 with user namespaces, or 6.2 with Landlock. Run `launch place` on such hosts, "
    "or write the placement file by hand."
)


def enter_or_refuse(spawn: Spawn, channel: Channel) -> None:
    """Isolates the trial, or exits. Call it before a second thread starts, and before the user's code."""
    try:
        if not enter(spawn):
            channel.send(Notice(f"{_LIMITED}."))
    except OSError as error:
        reason = encodable(f"cannot keep a trial from changing your files: {error}")
        channel.send(Raised(BAD_INPUT, reason, "", from_peer=False, advice=_NEEDS))
        os._exit(BAD_INPUT)


def enter(spawn: Spawn) -> bool:
    """Isolates the trial, and returns whether it may write anywhere. A host's tasks share one view."""
    assert spawn.trial
    if sys.platform != "linux":
        raise OSError("this is not Linux")
    os.makedirs(spawn.scratch, 0o700, exist_ok=True)
    scratch, cwd = Path(spawn.scratch).resolve(), Path.cwd()
    folder = scratch / f"trial-{spawn.trial.number}"
    folder.mkdir(exist_ok=True)
    ours = [scratch, *filter(Path.is_dir, [Path(spawn.run_dir).resolve()])]
    script = Path(spawn.script) if spawn.script_kind == "script" and spawn.script else None
    with open(folder / "way", "a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)  # The first task prepares, and notes how for the others.
        note.seek(0)
        if not (way := note.read()):
            for earlier in set(scratch.glob("trial-*")) - {folder}:
                shutil.rmtree(earlier, ignore_errors=True)
            words = [word for process in spawn.processes for word in process.args or ()]
            way = _prepare(folder, cwd, ours, script, words)
            note.write(way)
        elif way != _MIRRORED:
            overlay.join(int(way), folder, cwd)
        if way == _MIRRORED:
            _enter_mirror(mirror.Mirror(folder), spawn, cwd, script)
            landlock.allow_writes_only_in(ours)
    trackers.turn_off(folder)
    return way != _MIRRORED


def _enter_mirror(view: mirror.Mirror, spawn: Spawn, cwd: Path, script: Path | None) -> None:
    view.enter(cwd)
    if script and script.is_absolute():
        spawn.script = str(view.of(script))
    for process in spawn.processes:
        process.args = process.args and list(map(view.argument, process.args))
    if spawn.module_root:
        spawn.module_root = str(view.of(Path(spawn.module_root)))


def _prepare(folder: Path, cwd: Path, ours: list[Path], script: Path | None, words: list[str]) -> str:
    if obstacle := overlay.create(folder, cwd, ours, words):
        if lack := landlock.lack():
            raise OSError(f"{obstacle}, and {lack}")
        wanted = [cwd]
        with contextlib.suppress(OSError):
            wanted += [script.resolve().parent] if script else []
        mirror.Mirror(folder).create(wanted)
        return _MIRRORED
    return str(os.getpid())
