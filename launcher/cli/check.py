from pathlib import Path

import click

from launcher.cli.common import PATH, SETTINGS


@click.command()
@SETTINGS
@click.argument("spec", type=PATH)
def check(spec: Path, settings: tuple[str, ...]) -> None:
    """Validate SPEC, and print what would run where."""
    from launcher.cli import preview
    from launcher.spec import load

    click.echo(preview.describe(load(spec, settings)))
