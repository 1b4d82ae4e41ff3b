import sys
from pathlib import Path
from typing import Any

import click

from launcher.cli.common import PATH


class _Run(click.Command):
    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("launch", "[OPTIONS] SPEC JOB.py [ARGS]...")


@click.command(cls=_Run, hidden=True, context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--workers",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="In place of SPEC: train a Keras script on N workers on this machine.",
)
@click.option("--out", type=PATH, metavar="DIR", help="The run folder.  [default: runs/<time>-<job>]")
@click.option(
    "--trace",
    type=click.Choice(["off", "sample", "all"]),
    default="sample",
    show_default=True,
    help="Which steps to time op by op.",
)
@click.option("-q", "--quiet", is_flag=True, help="Say nothing but warnings and errors.")
@click.option("-v", "--verbose", is_flag=True, help="Show TensorFlow's own log lines too.")
@click.argument("spec", type=click.UNPROCESSED)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="JOB.py")
@click.pass_context
def run(ctx: click.Context, /, spec: str, command: tuple[str, ...], **options: Any) -> None:
    """Run JOB.py on the cluster that SPEC describes."""
    from launcher.cli import arguments

    is_job = options["workers"] and not arguments.is_spec(spec)
    if (
        command and command[0].startswith("-") and not is_job
    ):  # Options may also stand between SPEC and JOB.py.
        before = [
            f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value
        ]
        options = run.make_context("run", [*before, *command], ctx.parent).params
        command = (options.pop("spec"), *options.pop("command"))
    if workers := options.pop("workers"):
        command = (spec, *command)
        loaded = arguments.workers_and_job(workers, command)
    else:
        group = ctx.find_root().command
        assert isinstance(group, click.Group)
        loaded = arguments.spec_and_job(
            Path(spec), command, [name for name in group.commands if name != "run"]
        )

    from launcher.supervisor.request import Request
    from launcher.supervisor.run import run_in_foreground

    sys.exit(run_in_foreground(Request(loaded, command[0], command[1:], **options)))
