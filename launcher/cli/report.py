from pathlib import Path

import click

from launcher.cli.common import PATH


@click.command()
@click.argument("run_dir", type=PATH, required=False)
def report(run_dir: Path | None) -> None:
    """Rebuild and print a run's report (default: the latest)."""
    from launcher import reports

    click.echo(reports.rebuild(run_dir), nl=False, color=True)
