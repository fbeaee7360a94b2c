"""Looking into an earlier release's dataset for wrong items, or items on the wrong side of the split.

A dataset of other files than today's rules choose needs no look: its `files/` asset is out of date.
"""

import numpy as np

from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.project import Project
from sae_pipeline.config.suffixes import RECORDS, split_suffix
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.datasets.splits import Splits
from sae_pipeline.migration.fingerprints import is_of_first_release
from sae_pipeline.store import units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.listing import ListedFile, read_listing
from sae_pipeline.store.store import Store

_UNITS_LOOKED_AT = 4096


def dataset_fault(stored: Artifact, project: Project, name: str) -> str | None:
    config, dataset = project.datasets[name], DatasetUnits(stored)
    listing = list(read_listing(Store(project.store_path).require(f"files/{name}")))
    if fault := _trained_on_holdout(dataset, config, listing):
        return fault
    if is_of_first_release(stored.manifest) and config.kind == "text":
        return _read_as_plain_text(listing) or _two_start_tokens(dataset)
    return None


def _trained_on_holdout(dataset: DatasetUnits, config: Dataset, listing: list[ListedFile]) -> str | None:
    splits = Splits(config, listing)
    held_out = {file.path for file in listing if file.root == "path" and splits.is_held_out(file)}
    training_files = np.unique(dataset.origins.table["file"][dataset.table["split"] == units.TRAIN])
    for number in training_files.tolist():
        if (path := dataset.origins.paths[number]) in held_out:
            return f"trained on {path}, which is held out"
    return None


def _read_as_plain_text(listing: list[ListedFile]) -> str | None:
    """The first release did that with any file that `path` named, unless it knew the suffix."""
    for file in listing:
        form, compression = split_suffix(file.path)
        is_known = file.path.lower().endswith((".jsonl", ".jsonl.gz", ".parquet"))
        if (form in RECORDS or compression) and not is_known:
            return f"read {file.path} as plain text"
    return None


def _two_start_tokens(dataset: DatasetUnits) -> str | None:
    """Units lie in the order of their hashes, so the first ones are a fair sample."""
    prefix = dataset.artifact.details["prefix"]
    numbers = np.arange(min(len(dataset.table), _UNITS_LOOKED_AT))
    windows = dataset.items_at(numbers, np.zeros_like(numbers))
    if prefix and any(window[: 2 * len(prefix)].tolist() == 2 * prefix for window in windows):
        return "gave a second start token to text that had its own"
    return None
