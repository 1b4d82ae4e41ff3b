"""`launch place`: its scratch folder, its trials and its file."""

import os
import shlex
import shutil
import tempfile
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
    "LAUNCH_RUN_DIR is a scratch folder; any other file that it writes by then is written for real."
)


def place(request: Request, path: Path, words: list[str]) -> int:
    """`words` are the spec and the job, as typed."""
    checks.check(request)
    file.servers(request.spec)
    _check_path(path)
    choices: list[Choice] = []

    def choose(trials: Trials) -> None:
        choices.append(Chooser(request.spec, trials, trials.say).choose())

    # Beside the job, since other hosts may share this disk but not /tmp.
    scratch = Path(tempfile.mkdtemp(prefix=".launch-place-", dir="."))
    try:
        series = Series(replace(request, trace="all"), RunFolder.create(scratch, ""), _UP_FRONT, choose)
        series.signals.install()
        if code := series.supervise().exit_code:
            return code
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    (choice,) = choices
    remarks = [printable(each) for each in (summary.headline(choice), *choice.remarks)]
    kept = _keep_earlier(path)
    path.write_text(file.to_text(choice.kept.placement, remarks))
    command = shlex.join(["launch", "--placement", str(path), *words])
    print(summary.describe(choice, f"Wrote {path}{kept}. Run with it: {command}"), end="")
    return 0


def _check_path(path: Path) -> None:
    if path.is_dir() or not (os.access(path.parent, os.W_OK) and os.access(".", os.W_OK)):
        raise InputError(f"cannot write {path}, or a scratch folder here; name another file, or go elsewhere")


def _keep_earlier(path: Path) -> str:
    """It may have been edited by hand."""
    if not os.path.lexists(path):
        return ""
    names = (path.with_name(f"{path.name}.{number}") for number in range(1, 1 << 30))
    free = next(each for each in names if not os.path.lexists(each))
    return f", and kept the earlier one as {path.rename(free)}"
