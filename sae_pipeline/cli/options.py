"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ProjectFile = Annotated[Path | None, typer.Option("--project", "-p", help="Default: $SAE_PROJECT, else ./sae.yaml.")]
Device = Annotated[str, typer.Option(envvar="SAE_DEVICE", help="auto, cuda, cuda:N, mps or cpu.")]
Data = Annotated[str, typer.Argument(help="Text, chat or images: a folder, a file, a glob or a URL.")]
TextColumn = Annotated[str | None, typer.Option("--text", metavar="COLUMN", help="The column that holds the text.")]
Select = Annotated[str, typer.Option(help="Dagster's syntax, such as '*saes/NAME'.")]
