import sys
from pathlib import Path

import click

from launcher.cli.common import PATH, SETTINGS, JobCommand


@click.command(cls=JobCommand)
@SETTINGS
@click.option("--out", type=PATH, default="placement.yaml", metavar="FILE", help="[default: placement.yaml]")
@click.option("-v", "--verbose", is_flag=True, help="Show the job's output too.")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="SPEC JOB.py [ARGS]...")
def place(words: tuple[str, ...], settings: tuple[str, ...], out: Path, verbose: bool) -> None:
    """Find on which task each part of the model runs fastest, and write that to a file for --placement."""
    from launcher.cli import arguments
    from launcher.manage import placing

    request = arguments.request(words, None, settings, False, {"verbose": verbose})
    sys.exit(placing.place(request, out, [*(f"--set={each}" for each in settings), *words]))
