"""What the commands share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)
SETTINGS = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of the spec."
)
