"""The `peerlane` program."""

import sys
from typing import Annotated, Any

import typer

import peerlane
from peerlane._cli.bench_command import bench
from peerlane._cli.doctor.command import doctor
from peerlane._cli.machine import fail
from peerlane._cli.plan import plan
from peerlane._cli.topo import topo

# Typer does not export it. It is Click's in older releases, and Typer's own in newer ones.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its panels cut words off in a narrow terminal
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"peerlane {peerlane.__version__}")
        raise typer.Exit


@app.callback()
def _commands(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Move arrays between GPUs, the host and processes."""


for command in (bench, doctor, topo, plan):
    # Without `short_help`, the list of commands would cut the summary off.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="peerlane", standalone_mode=False))
    except _UsageError as error:
        fail(f"{error.format_message()} (see peerlane --help)")
