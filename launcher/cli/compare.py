from pathlib import Path

import click

from launcher.cli.common import PATH


@click.command()
@click.argument("before", type=PATH, metavar="RUN_DIR")
@click.argument("after", type=PATH, metavar="RUN_DIR")
def compare(before: Path, after: Path) -> None:
    """Show what got faster or slower between two runs."""
    from launcher import reports

    click.echo(reports.compare(before, after), nl=False, color=True)
