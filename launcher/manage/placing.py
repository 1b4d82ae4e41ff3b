"""`launch place`: its scratch folder, its trials and its file."""

import contextlib
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.errors import InputError
from launcher.manage import checks
from launcher.placement import file, summary
from launcher.placement.choosing import Choice, Chooser
from launcher.run_folder import RunFolder
from launcher.supervisor.request import Request
from launcher.supervisor.trials import Series, Trials
from launcher.text import printable

_UP_FRONT = (
    "the script will start up to 10 times, and be ended after a few steps each time. "
    "What it writes to files is thrown away."
)
# Its input ends when we do. It then waits for the agents to end too, since they write in the folder.
_REMOVER = "import shutil, sys, time; sys.stdin.read(); time.sleep(2); shutil.rmtree(sys.argv[1], True)"


def place(request: Request, path: Path, words: list[str]) -> int:
    """Finds a placement and writes it to `path`. `words` are the spec and the job, as typed."""
    checks.check(request)
    file.servers(request.spec)
    _check_path(path)
    choices: list[Choice] = []

    def choose(trials: Trials) -> None:
        choices.append(Chooser(request.spec, trials, trials.say).choose())

    with _scratch_folder() as scratch:
        series = Series(replace(request, trace="all"), RunFolder.create(scratch, ""), _UP_FRONT, choose)
        series.signals.install()
        if code := series.supervise().exit_code:
            return code
    (choice,) = choices
    remarks = [printable(each) for each in (summary.headline(choice), *choice.remarks)]
    kept = _keep_earlier(path)
    path.write_text(file.to_text(choice.kept.placement, remarks))
    command = shlex.join(["launch", "--placement", str(path), *words])
    print(summary.describe(choice, f"Wrote {path}{kept}. Run with it: {command}"), end="")
    return 0


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A scratch folder beside the job, since hosts may not share /tmp. It is removed even after a kill."""
    scratch = Path(tempfile.mkdtemp(prefix=".launch-place-", dir="."))
    command, nowhere = [sys.executable, "-ISc", _REMOVER, scratch], subprocess.DEVNULL
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
    ) as remover:
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            remover.kill()


def _check_path(path: Path) -> None:
    if path.is_dir() or not (os.access(path.parent, os.W_OK) and os.access(".", os.W_OK)):
        raise InputError(f"cannot write {path}, or a scratch folder here; name another file, or go elsewhere")


def _keep_earlier(path: Path) -> str:
    """Renames an existing placement file, which may have been edited by hand."""
    if not os.path.lexists(path):
        return ""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    free = next(each for each in names if not os.path.lexists(each))
    return f", and kept the earlier one as {path.rename(free)}"
