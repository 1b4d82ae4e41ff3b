from pathlib import Path

import click

from launcher.cli.common import PATH


@click.command()
@click.argument("run_dir", type=PATH, required=False)
def stop(run_dir: Path | None) -> None:
    """End a run as Ctrl-C would (default: the latest), and wait for that."""
    from launcher.manage import stopping
    from launcher.run_folder import RunFolder
    from launcher.text import printable

    stopping.stop(RunFolder.find(run_dir), lambda text: click.echo(f"launch: {printable(text)}", err=True))
