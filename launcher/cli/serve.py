from pathlib import Path

import click

from launcher.cli.common import PATH


@click.command()
@click.option("--check", "only_check", is_flag=True, help="Start nothing; exit 0 if that server is up.")
@click.argument("spec", type=PATH)
@click.argument("task", metavar="JOB_NAME:INDEX")
def serve(spec: Path, task: str, only_check: bool) -> None:
    """Run one task's server in the foreground."""
    from launcher.agent.standalone import check_health, serve_forever
    from launcher.spec import load

    (check_health if only_check else serve_forever)(load(spec), task)
