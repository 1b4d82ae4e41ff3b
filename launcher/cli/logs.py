import contextlib
import os
from pathlib import Path

import click


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.argument("run_dir", required=False)
@click.argument("task", required=False)
def logs(run_dir: str | None, task: str | None, follow: bool) -> None:
    """Print a run's output (default: the latest's), or one TASK's whole log, such as worker:1."""
    from launcher.manage import following
    from launcher.records.pipes import write_all
    from launcher.run_folder import RUNS, RunFolder

    is_path = run_dir and (os.path.exists(run_dir) or os.path.exists(RUNS / run_dir) or "/" in run_dir)
    if not task and not (is_path and not str(run_dir).startswith("/job:")):
        run_dir, task = None, run_dir
    folder = RunFolder.find(Path(run_dir) if run_dir else None)
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):  # Neither touches the run.
        following.show(folder, task, follow, lambda data: write_all(1, data))
