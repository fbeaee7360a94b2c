"""The `sae-pipeline` command. Each subcommand imports what it needs, so that `--help` is quick."""

import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from sae_pipeline.cli.building import build, demo, init, plan, sites
from sae_pipeline.cli.checkpoints import compare, encode, export, publish
from sae_pipeline.cli.cluster import join, submit
from sae_pipeline.cli.copying import pull, push
from sae_pipeline.cli.one_line import diff, explain, inspect, train
from sae_pipeline.cli.serving import serve
from sae_pipeline.cli.tagging import tag
from sae_pipeline.cli.tracing import trace
from sae_pipeline.cli.upkeep import gc, verify
from sae_pipeline.cli.versions import keep, restore, status
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import PipelineError

app = typer.Typer(
    help="From raw folders to trained sparse autoencoders.",
    no_args_is_help=True,
    add_completion=False,
    # Dagster chains a step's error to itself, and Typer's traceback would follow that circle for ever.
    pretty_exceptions_enable=False,
)
_COMMANDS_BY_PURPOSE: dict[str, list[Callable[..., None]]] = {
    "Start with one command": [train, inspect, explain, diff, demo],
    "Write and build a project": [init, sites, plan, build],
    "Use a trained SAE": [serve, trace, tag, compare, encode, export, publish],
    "Look after versions and disk space": [status, restore, keep, verify, gc],
    "Use other machines": [submit, join, push, pull],
}
for purpose, commands in _COMMANDS_BY_PURPOSE.items():
    for command in commands:
        app.command(rich_help_panel=purpose)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sae-pipeline {version('sae-pipeline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    log = Runtime().log
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app()
    except (PipelineError, OSError) as error:
        sys.exit(f"Error: {error}")
