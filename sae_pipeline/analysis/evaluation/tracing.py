"""Getting back from stored rows to the model and the items that they came from."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.activations.storage.paired import PairedRows
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.sets import ActivationSet
from sae_pipeline.datasets.whole_documents import units_for
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.segments import load_table
from sae_pipeline.errors import StoreError
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.provenance import Provenance


@dataclass
class TracedRows:
    provenance: Provenance
    batcher: InputBatcher
    numbers: dict[str, np.ndarray]
    """Per split, where each of the memmap's units stands in the dataset's table."""

    def of_pairs(self, train: Activations, held_out: Activations) -> "TracedRows":
        """Paired rows have only the units that all their sites have."""
        if not isinstance(train, PairedRows) or not isinstance(held_out, PairedRows):
            return self
        ids = {
            "train": train.unit_table["id"],
            "val": held_out.unit_table["id"][: None if held_out is not train else 0],
        }
        numbers = {split: units.find(self.batcher.dataset.table["id"], own) for split, own in ids.items()}
        return dataclasses.replace(self, numbers=numbers)


def trace_rows(
    memmap: Artifact, config: ActivationSet, datasets: Mapping[str, tuple[Dataset, Artifact]], identities: Identities
) -> TracedRows | None:
    """None for imported rows. Refuses if the model or the dataset is no longer what the rows were made from."""
    provenance = Provenance.read(MemmapDetails.of(memmap).source)
    if provenance is None:
        return None
    changed = StoreError(
        f"The model or the dataset has changed since {memmap.manifest.key} was built. Materialize '*'."
    )
    if not isinstance(config, HarvestedSet) or config.dataset != provenance.dataset:
        raise changed
    spec = provenance.spec(identities.root)
    dataset_config, artifact = datasets[config.dataset]
    dataset = units_for(spec.config, artifact)
    table = load_table(memmap)
    numbers = units.find(dataset.table["id"], table["id"])
    if (
        identities.model(config, spec.where) != provenance.identity
        or provenance.items not in artifact.manifest.parts.values()
        or (numbers < 0).any()
    ):
        raise changed
    # A folder may have been renamed since, which rebuilds nothing.
    now = config.model_dump(include={"model", "weights", "device_map", "max_memory", "batch_size"})
    text = spec.text
    named = dataset_config.tokenizer_name()
    if named:
        text = text | {"tokenizer": named[0]}
    elif text.get("tokenizer") == provenance.model:
        text = text | {"tokenizer": config.model}
    spec = dataclasses.replace(spec, config=spec.config.model_copy(update=now), text=text)
    by_split = {name: numbers[table["split"] == split] for split, name in enumerate(units.SPLITS)}
    return TracedRows(provenance, InputBatcher(spec, dataset), by_split)
