"""The command line. A command imports what is heavy only when it runs."""

import os
import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer
import typer.core

from hushgrad.cli import output
from hushgrad.cli.attack import attack
from hushgrad.cli.audit import audit
from hushgrad.cli.budget import budget
from hushgrad.cli.demo import demo
from hushgrad.cli.deploy import coordinate, join, keys
from hushgrad.cli.federate import federate
from hushgrad.cli.models import evaluate, predict
from hushgrad.cli.prepare import prepare
from hushgrad.cli.report import report
from hushgrad.cli.train import train
from hushgrad.errors import HushgradError

# Help is plain text. Typer would still load rich for it, and print "\\[required]".
typer.core.HAS_RICH = False

app = typer.Typer(
    no_args_is_help=True,
    # Rich's tracebacks can show local variables, which hold private rows.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_COMMANDS: dict[Callable[..., None], str] = {
    demo: "Train with privacy and without, and see what each leaks.",
    prepare: "Turn dialogues into a file to train on.",
    train: "Train a model, and write a run folder.",
    predict: "Use a run's model.",
    evaluate: "Measure a run's model on labelled data.",
    budget: "Work out ε from noise, noise from ε, or the cost of runs.",
    audit: "Measure what a model gives away about its training data.",
    attack: "Measure a classifier on perturbed inputs.",
    report: "Write a run's page, a comparison or a privacy statement.",
    federate: "Train across simulated clients.",
    keys: "Make the certificate and keys for real sites.",
    coordinate: "Train across real sites.",
    join: "Take part as a site.",
}
for command, summary in _COMMANDS.items():
    app.command(short_help=summary)(command)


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
