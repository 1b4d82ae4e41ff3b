"""Checking a run's command line, before anything is started."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import InputError
from launcher.spec import Spec, load, parse

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")


def is_spec(path: str) -> bool:
    return path.endswith(_SPEC_SUFFIXES)


def workers_and_job(workers: int, command: Sequence[str]) -> Spec:
    if is_spec(command[0]):
        raise InputError(
            f"give either -n or a spec; for {workers} workers, write `worker: {workers}` in {command[0]}"
        )
    _check_job(f"-n {workers}", command)
    return parse(f"cluster: {{worker: {workers}}}\ndata_parallel: true".encode())


def spec_and_job(spec_path: Path, command: Sequence[str], commands: Sequence[str]) -> Spec:
    if not os.path.exists(spec_path) and (
        near := difflib.get_close_matches(str(spec_path), commands, 1, 0.75)
    ):
        raise InputError(f"{spec_path} is neither a file nor a command; did you mean `launch {near[0]}`?")
    if command and command[0].endswith(_SPEC_SUFFIXES) and spec_path.suffix not in _SPEC_SUFFIXES:
        raise InputError(
            f"the two arguments are swapped; the spec comes first: launch {command[0]} {spec_path}"
        )
    spec = load(spec_path)
    if not command:
        raise InputError(f"the job is missing: launch {spec_path} JOB.py, or launch check {spec_path}")
    _check_job(str(spec_path), command)
    return spec


def _check_job(before: str, command: Sequence[str]) -> None:
    job = command[0]
    if os.path.basename(job) in ("python", "python3"):
        raise InputError(f"leave out `{job}`: launch {before} {' '.join(command[1:2]) or 'JOB.py'}")
    if job.endswith((*_SPEC_SUFFIXES, ".ipynb")):
        raise InputError(f"{job}: the job must be a Python script, such as train.py")
    try:
        open(job, "rb").close()
    except OSError as error:
        raise InputError(f"{job}: cannot read the job: {error.strerror}. Check the path.") from None
