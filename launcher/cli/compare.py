from pathlib import Path

import click

from launcher.cli.common import PATH


@click.command()
@click.argument("run_dirs", type=PATH, nargs=-1, metavar="[RUN_DIR]...")
def compare(run_dirs: tuple[Path, ...]) -> None:
    """Show runs in one table (default: all). Of two, also what got faster or slower."""
    from launcher import reports

    click.echo(reports.compare(run_dirs), nl=False, color=True)
