"""The command that adds features to any data."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sae_pipeline import api
from sae_pipeline.cli.checkpoints import Checkpoint
from sae_pipeline.cli.names import named
from sae_pipeline.cli.options import Data, Device, ProjectFile, TextColumn
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.store import store_of
from sae_pipeline.errors import ConfigError

if TYPE_CHECKING:
    from sae_pipeline.models.provenance import Provenance


def tag(
    sae: Checkpoint,
    data: Data,
    output: Annotated[Path, typer.Argument(metavar="OUT.parquet", help="The file to write.")],
    text: TextColumn = None,
    project: ProjectFile = None,
    device: Device = "auto",
) -> None:
    """Write the data's rows and columns in order, with each row's features, activations and labels."""
    from sae_pipeline.analysis.exports.tags import Tagger
    from sae_pipeline.cli.quickstart.data import GivenData
    from sae_pipeline.engine.pipeline.devices import candidates
    from sae_pipeline.models.provenance import inputs_of

    if output.suffix != ".parquet" or output.is_dir():
        raise ConfigError(f"{output}: the output is one Parquet file. Give it a name that ends in .parquet.")
    location = named(sae, "saes", project)
    loaded = api.load_sae(location, next(iter(candidates(device))))
    sources = inputs_of(loaded.metadata)
    usual_columns = [column for each in sources.values() if (column := _text_column(location, each))]
    given = GivenData(data, text, usual_columns)
    if output.exists() and any(output.samefile(str(file)) for file in given.files if not file.is_remote):
        raise ConfigError(f"{output} is part of the data, and would be overwritten. Write to another place.")
    has_pictures = given.config.kind == "images"
    fitting = [name for name, each in sources.items() if (each.kind == "images") == has_pictures]
    if sources and not fitting:
        trained_on = next(iter(sources.values())).kind
        raise ConfigError(f"{data} is {given.config.kind}, and {sae} was trained on {trained_on}. Give such data.")

    tagger = Tagger(given.files, given.config, Runtime())
    with loaded.attach(source=next(iter(fitting), None)) as probe:
        if not probe.features:
            Runtime().log.warning(f"The features of {sae} are not built, so their labels are empty.")
        tagger.write(probe, output)
    untagged = (
        f", of which {tagger.untagged:,} are empty or unreadable, and have no features" if tagger.untagged else ""
    )
    print(f"{tagger.rows:,} rows{untagged}: {output}")


def _text_column(location: str, source: "Provenance") -> str | None:
    """The one that the SAE was trained on, if its store tells."""
    store = store_of(Path(location).expanduser())
    dataset = store.current(f"datasets/{source.dataset}") if store else None
    return dataset.manifest.config.get("text_field") if dataset else None
