"""Checking what is to run, before anything is started."""

import contextlib
import os
import shlex
import shutil
from pathlib import Path

from launcher import program
from launcher.errors import InputError
from launcher.spec import SUFFIXES
from launcher.spec.address import LOCALHOST
from launcher.staging.source import Source
from launcher.supervisor.request import Request

_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch")


def check(request: Request) -> None:
    {"script": _check_script, "module": _check_module, "command": _check_command}[request.program](request)
    if request.spec.send:
        Source(request.program, request.script, request.spec.send)


def _check_script(request: Request) -> None:
    job, before = request.script, shlex.quote(request.spec_path) if request.spec_path else "-n N"
    if os.path.basename(job) in ("python", "python3"):
        raise InputError(
            f"leave out `{job}`: launch {before} {shlex.join(request.arguments[:2]) or 'JOB.py'}"
        )
    if job.endswith((*SUFFIXES, ".ipynb")):
        raise InputError(f"{job}: the job must be a Python script, such as train.py")
    try:
        with open(job, "rb") as file:
            first_line = file.readline(200) if os.path.isfile(job) else b""
    except OSError as error:
        if not job.endswith(".py") and program.main_files(job, [os.getcwd()]) and not shutil.which(job):
            raise InputError(f"{job} is a module: launch {before} -m {job}") from None
        if job.endswith(".py") or not shutil.which(job):
            raise InputError(f"{job}: cannot read the job: {error.strerror}. Check the path.") from None
        raise InputError(f"{job} is not a Python script: launch --no-python {before} {job} …") from None
    is_other = first_line.startswith((b"#!", b"\x7fELF")) and b"python" not in first_line
    if job.endswith(_SHELL_SUFFIXES) or (is_other and not job.endswith(".py")):
        command = shlex.join([job] if os.access(job, os.X_OK) else ["bash", job])
        raise InputError(f"{job} is not a Python script: launch --no-python {before} {command}")


def _check_module(request: Request) -> None:
    name, spec = request.script, request.spec
    if name.endswith(".py") or "/" in name:
        meant = name.removesuffix(".py").removeprefix("./").strip("/").replace("/", ".")
        if "/" in name or not program.main_files(name, [os.getcwd()]):
            raise InputError(f"-m takes a module's name, not a file's: -m {meant}")
    envs = [spec.env | job.env for job in spec.cluster.values()] + [spec.env]
    paths = [program.search_path(os.getcwd(), env) for env in envs]
    if not _is_elsewhere(request) and not any(program.main_files(name, path) for path in paths):
        if any(program.files_of(name, path) is not None for path in paths):
            raise InputError(f"{name} is a package with no __main__.py; name a module in it: -m {name}.train")
        raise InputError(
            f"there is no module {name} here. Run launch from the folder that holds it, or install it."
        )


def _check_command(request: Request) -> None:
    name = request.script
    if request.spec.data_parallel:
        raise InputError("`data_parallel` works inside Python: leave --no-python out, or remove that key")
    if Path(name).is_file() and not shutil.which(name):
        with contextlib.suppress(OSError), open(name, "rb") as file:
            through = "python" if name.endswith(".py") or b"python" in file.readline(200) else "bash"
            raise InputError(f"{name} is not executable. Run `chmod +x {name}`, or write `{through} {name}`.")
    has_own_path = any("PATH" in request.spec.env | job.env for job in request.spec.cluster.values())
    if not (shutil.which(name) or has_own_path or _is_elsewhere(request)):
        raise InputError(f"{name}: there is no such command. Check its name and the PATH.")


def _is_elsewhere(request: Request) -> bool:
    """Whether the job may run on another host, which may have what this machine lacks."""
    spec = request.spec
    hosts = {address.machine for job in spec.cluster.values() for address in job.addresses}
    return bool(spec.python or spec.workdir or spec.hosts or spec.kubernetes.image) or (
        hosts != {LOCALHOST} and "/" not in request.script
    )
