"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ProjectFile = Annotated[Path | None, typer.Option("--project", "-p", help="Default: $SAE_PROJECT, else ./sae.yaml.")]
Device = Annotated[str, typer.Option(envvar="SAE_DEVICE", help="auto, cuda, cuda:N, mps or cpu.")]
