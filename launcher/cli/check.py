from pathlib import Path

import click

from launcher.cli.common import PATH


@click.command()
@click.argument("spec", type=PATH)
def check(spec: Path) -> None:
    """Validate SPEC, and print what would run where."""
    from launcher.cli import preview
    from launcher.spec import load

    click.echo(preview.describe(load(spec)))
