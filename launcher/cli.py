"""Arguments to calls. Each command imports what it needs, so that `--help` and `check` are instant."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from launcher import __version__
from launcher.errors import LaunchError

_PATH = click.Path(path_type=Path, readable=False)


class _Commands(click.Group):
    """Whatever names no command is a run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "-h", "--help", "--version"):
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("launch", "[OPTIONS] SPEC JOB.py [ARGS]...")
        formatter.write_usage("launch", "[OPTIONS] -n N JOB.py [ARGS]...", prefix="   or: ")
        formatter.write_usage("launch", "COMMAND [ARGS]...", prefix="   or: ")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in (*run.params, *self.get_params(ctx)) if isinstance(each, click.Option)]
        with formatter.section("Options"):
            formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])
        self.format_commands(ctx, formatter)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LaunchError as error:
            from launcher.text import printable

            click.echo(f"launch: {printable(str(error))}", err=True)
            sys.exit(error.exit_code)


class _Run(click.Command):
    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("launch", "[OPTIONS] SPEC JOB.py [ARGS]...")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tf-launch")
def main() -> None:
    """Start the TensorFlow cluster that SPEC describes, run JOB.py on it, and report where the time went.

    Everything after JOB.py is the job's. The smallest SPEC is a file that says `cluster: {local: 4}`.
    """
    for fd in (0, 1, 2):  # A closed one would be taken by the next file that is opened.
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


@main.command(cls=_Run, hidden=True, context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--workers",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="In place of SPEC: train a Keras script on N workers on this machine.",
)
@click.option("--out", type=_PATH, metavar="DIR", help="The run folder.  [default: runs/<time>-<job>]")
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
    from launcher import arguments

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
        loaded = arguments.spec_and_job(
            Path(spec), command, [name for name in main.commands if name != "run"]
        )

    from launcher.supervisor.context import Request
    from launcher.supervisor.run import run_in_foreground

    sys.exit(run_in_foreground(Request(loaded, command[0], command[1:], **options)))


@main.command()
@click.argument("spec", type=_PATH)
def check(spec: Path) -> None:
    """Validate SPEC, and print what would run where."""
    from launcher import preview
    from launcher.spec import load

    click.echo(preview.describe(load(spec)))


@main.command()
@click.option("--check", "only_check", is_flag=True, help="Start nothing; exit 0 if that server is up.")
@click.argument("spec", type=_PATH)
@click.argument("task", metavar="JOB_NAME:INDEX")
def serve(spec: Path, task: str, only_check: bool) -> None:
    """Run one task's server in the foreground."""
    from launcher.serving import check_health, serve_forever
    from launcher.spec import load

    (check_health if only_check else serve_forever)(load(spec), task)


@main.command()
@click.argument("run_dir", type=_PATH, required=False)
def report(run_dir: Path | None) -> None:
    """Rebuild and print a run's report (default: the latest)."""
    from launcher import reports

    click.echo(reports.rebuild(run_dir), nl=False, color=True)


@main.command()
@click.argument("before", type=_PATH, metavar="RUN_DIR")
@click.argument("after", type=_PATH, metavar="RUN_DIR")
def compare(before: Path, after: Path) -> None:
    """Show what got faster or slower between two runs."""
    from launcher import reports

    click.echo(reports.compare(before, after), nl=False, color=True)
