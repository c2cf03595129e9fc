"""The command line. A command imports what is heavy only when it runs."""

import os
import sys
import time
from typing import Annotated

import typer

from hushgrad.cli import output
from hushgrad.cli.commands import Commands
from hushgrad.errors import HushgradError

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    # Rich's tracebacks can show local variables, which hold private rows.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"hushgrad {version('hushgrad')}")
        raise typer.Exit


@app.callback()
def _front(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train PyTorch models with differential privacy. Start with: hushgrad demo"""


def main() -> None:
    with output.terminal():
        try:
            app(prog_name="hushgrad")
        except HushgradError as error:
            if output.follows():
                # Rank 0 has most likely met the same error. Let it speak before torchrun,
                # seeing a rank fail, stops the others.
                time.sleep(5)
                output.say(f"Error in rank {os.environ['RANK']}: {error}")
            else:
                output.say(f"Error: {error}")
            sys.exit(2)
