"""The `peerlane` program."""

import sys

import typer

from peerlane._cli.bench_command import bench
from peerlane._cli.doctor.command import doctor
from peerlane._cli.machine import fail
from peerlane._cli.plan import plan
from peerlane._cli.topo import topo

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """Move arrays between GPUs, the host and processes."""


for command in (bench, doctor, topo, plan):
    app.command()(command)


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="peerlane", standalone_mode=False))
    except typer.TyperException as error:
        fail(f"{error} (see peerlane --help)")
