"""Getting back from stored rows to the model and the items that they came from."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from sae_pipeline.activations.feed import Feed, recorded_spec
from sae_pipeline.config.activations import HarvestedSet, Site
from sae_pipeline.config.project import Project
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.errors import StoreError
from sae_pipeline.models.positions import Layout
from sae_pipeline.planning.identities import Identities
from sae_pipeline.store import units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.segments import load_table


@dataclass
class Provenance:
    feed: Feed
    site: Site
    layout: Layout
    precision: str
    numbers: dict[str, np.ndarray]
    """Per split, where each of the memmap's units stands in the dataset's table."""


def provenance(project: Project, identities: Identities, memmap: Artifact) -> Provenance | None:
    """None for imported rows. Refuses if the model or the dataset is no longer what the rows were made from."""
    source: dict[str, Any] = memmap.details["source"]
    if source["kind"] == "imported":
        return None
    spec, site, layout = recorded_spec(source, project.root)
    config = project.activations[source["set"]]
    dataset = DatasetUnits(identities.store.require(f"datasets/{source['dataset']}"))
    table = load_table(memmap)
    numbers = units.find(dataset.table["id"], table["id"])
    if (
        not isinstance(config, HarvestedSet)
        or identities.model(config, spec.where) != source["identity"]
        or source["items"] not in dataset.artifact.manifest.parts.values()
        or (numbers < 0).any()
    ):
        raise StoreError(
            f"The model or the dataset has changed since {memmap.manifest.key} was built. Materialize '*'."
        )
    now = config.model_dump(include={"model", "weights", "device_map", "max_memory", "batch_size"})
    # A folder may have been renamed since, which rebuilds nothing.
    text = spec.text and spec.text | project.datasets[config.dataset].model_dump(include={"tokenizer"})
    spec = dataclasses.replace(spec, config=spec.config.model_copy(update=now), text=text)
    by_split = {name: numbers[table["split"] == split] for split, name in enumerate(units.SPLITS)}
    return Provenance(Feed(spec, dataset), site, layout, source["precision"], by_split)
