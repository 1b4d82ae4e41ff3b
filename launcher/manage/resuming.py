"""A run's command, read back from its folder, with what was redacted put in again."""

import contextlib
import getpass
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from launcher import backends, run_lock
from launcher.errors import InputError
from launcher.placement import file
from launcher.records.events import RunBegan, RunEnded
from launcher.run_folder import RunFolder
from launcher.spec import Spec, fingerprints, load, parse, resolved
from launcher.spec.secrets import REDACTED, Redactor, could_be, is_secret
from launcher.supervisor.request import Request


def last_command(folder: RunFolder) -> RunBegan:
    commands = [event for event in folder.events(RunBegan) if isinstance(event, RunBegan)]
    if not (commands and commands[-1].spec):
        raise InputError(
            f"{folder.path} does not record where it was started. Give its command again: "
            f"launch --resume {folder.path} SPEC JOB.py [ARGS]"
        )
    return commands[-1]


def request_of(folder: RunFolder, began: RunBegan, settings: Sequence[str]) -> tuple[Request, str | None]:
    """The recorded request, and a warning if the spec's file has changed. Call it in the run's own cwd."""
    original = None
    with contextlib.suppress(InputError):
        original = load(Path(began.spec_path)) if began.spec_path else None
    data: dict[str, Any] = yaml.safe_load(began.spec)
    given = [each.partition("=")[0] for each in settings]
    keys = [*began.overridden, *given]
    warning = _changes(began, data, original, keys)
    _restore(data, began, original, given, folder)
    spec = parse(yaml.safe_dump(data).encode(), f"the spec of {folder.path}", settings)
    placement = (
        file.parse(began.placement.encode(), f"the placement of {folder.path}", spec)
        if began.placement
        else None
    )
    words = _arguments(began, folder)
    name, *arguments = words[1:] if began.program == "module" else words
    return Request(
        spec, name, arguments, began.program, began.spec_path, keys, trace=began.trace, placement=placement
    ), warning


def refuse_if_done(folder: RunFolder, request: Request) -> None:
    """Refuses to resume a run that succeeded with this command. It would train again over its results."""
    *_, began, ended = None, None, *filter(None, folder.events(RunBegan, RunEnded))
    if not (isinstance(began, RunBegan) and isinstance(ended, RunEnded) and ended.status == "succeeded"):
        return
    this = request.began(Redactor())
    is_same = all(
        getattr(began, key) == getattr(this, key) for key in ("command", "spec", "placement", "trace")
    )
    if is_same and not any(
        fingerprints.differ(value, this.fingerprints.get(key)) for key, value in began.fingerprints.items()
    ):
        raise InputError(
            f"{folder.path} has succeeded, so there is nothing to resume. Start a new run, or go on in its "
            f"folder with another command: launch --resume {folder.path} SPEC JOB.py [ARGS]"
        )


def requeued(request: Request) -> RunFolder | None:
    """The run that this very command began, before its batch job was put back in the queue."""
    if not backends.is_requeued():
        return None
    this = request.began(Redactor())
    for folder in [RunFolder(request.out)] if request.out else RunFolder.all():
        with contextlib.suppress(OSError, InputError):
            if (first := folder.first_event()) and first.batch_job == this.batch_job:
                is_same = (first.command, first.spec, first.cwd) == (this.command, this.spec, this.cwd)
                if request.out or (
                    is_same and not _differ_in_variables(first, this) and not run_lock.is_live(folder)
                ):
                    return folder
    return None


def _differ_in_variables(one: RunBegan, other: RunBegan) -> bool:
    """Whether redacted variables differ. Secrets don't count, since a batch job may fetch them anew."""
    return any(
        fingerprints.differ(value, other.fingerprints.get(key))
        for key, value in one.fingerprints.items()
        if "env." in key and not is_secret(key.rpartition(".")[2])
    )


def _holes(
    data: dict[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """The path of each value that was redacted, and its section."""
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _holes(value, (*path, key))
        elif REDACTED in str(value):
            yield (*path, key), data


def _restore(
    data: dict[str, Any], began: RunBegan, original: Spec | None, given: Sequence[str], folder: RunFolder
) -> None:
    whole = resolved.flattened(resolved.to_data(original, None)) if original else {}
    missing = []
    for path, section in list(_holes(data)):
        key, stored = ".".join(path), section[path[-1]]
        if _covers(given, key):
            continue
        # What --set gave is not what the file says.
        if could_be(stored, whole.get(key)) and whole[key] != stored and not _covers(began.overridden, key):
            section[path[-1]] = whole[key]
        elif os.isatty(0) and isinstance(stored, str):
            section[path[-1]] = getpass.getpass(f"launch: {key} was redacted. Type it again: ")
        else:
            missing.append(f"--set {key}=…")
    if missing:
        raise InputError(
            f"{folder.path} keeps no secrets, and its spec's file does not have these. Give them again: "
            f"launch --resume {folder.path} {' '.join(missing)}"
        )


def _covers(keys: Sequence[str], key: str) -> bool:
    return any(key == each or key.startswith(f"{each}.") for each in keys)


def _arguments(began: RunBegan, folder: RunFolder) -> list[str]:
    words = list(began.command)
    for at, word in enumerate(words):
        if REDACTED not in word:
            continue
        name = word.removesuffix(REDACTED).rstrip("=") or words[at - 1]
        if not (os.isatty(0) and word.endswith(REDACTED) and word.count(REDACTED) == 1):
            before = "--no-python " * (began.program == "command") + (began.spec_path or "-n N")
            raise InputError(
                f"{folder.path} does not keep the value of {name}. Give the command again, from {began.cwd}: "
                f"launch --resume {folder.path} {before} {shlex.join(began.command)}"
            )
        words[at] = word.replace(REDACTED, getpass.getpass(f"launch: {name} was redacted. Type it again: "))
    return words


def _changes(
    began: RunBegan, data: dict[str, Any], original: Spec | None, overridden: Sequence[str]
) -> str | None:
    if not original:
        return None
    then, now = resolved.flattened(data), resolved.flattened(resolved.to_data(original, None))
    keys = [key for key in then | now if not _covers(overridden, key)]
    changed = [key for key in keys if not could_be(then.get(key), now.get(key))]
    prints = resolved.redacted_fingerprints(original)
    shown = resolved.flattened(resolved.to_data(original, Redactor()))
    renewed = [
        key
        for key in keys
        if key in began.fingerprints
        and key not in changed
        and (fingerprints.differ(began.fingerprints[key], prints.get(key)) or shown[key] == now[key])
    ]
    warnings = []
    if changed and not (changed == ["backend"] and overridden):
        warnings.append(
            f"{began.spec_path} now differs in {', '.join(changed)}, and the run keeps its own values. "
            "To change one, add --set KEY=VALUE."
        )
    if renewed:
        warnings.append(
            f"The run takes the new {', '.join(renewed)} from {began.spec_path}, since its own was redacted."
        )
    return f"warning: {' '.join(warnings)}" if warnings else None
