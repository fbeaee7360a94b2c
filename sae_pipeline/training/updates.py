"""Whether an SAE can continue from its last version, and which of its rows are new."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sae_pipeline.activations.batches.blend import are_new
from sae_pipeline.activations.harvest.streaming import training_units
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.sae.checkpoint import CONFIG
from sae_pipeline.store import durable, units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.draft import Draft
from sae_pipeline.store.segments import load_table
from sae_pipeline.training.history import read_history
from sae_pipeline.training.job import SeenUnits, Update

MOST_NEW = 0.5
"""Beyond this share of new rows, retraining is better."""
_MAKES_ROWS = ("identity", "site", "policy", "items")
"""With another of these in a source's provenance, the same unit gives other rows."""


def units_file(number: int) -> str:
    """In an SAE's asset: the ids of the units that its source of that number had."""
    return f"units/{number}.npy"


def units_of(memmap: Artifact, dataset: Artifact | None) -> units.Table:
    """Those of its training rows. A streamed source comes with its dataset."""
    if dataset:
        items = DatasetUnits(dataset)
        return items.table[training_units(items, memmap.details["stream"]["needed"])]
    table = load_table(memmap)
    return table.compress((table["split"] == units.TRAIN) & (table["count"] > 0))


def record_of(checkpoint: Artifact) -> dict[str, Any]:
    return dict(durable.read_json(checkpoint.folder / CONFIG)["metadata"]["sae_pipeline"])


def obstacle(previous: Artifact, draft: Draft, width: int) -> str | None:
    """Why it cannot continue from that version."""
    old, new = previous.manifest, draft.manifest
    if changed := sorted(key for key in {*old.config, *new.config} if old.config.get(key) != new.config.get(key)):
        return f"`{changed[0]}` has changed"
    if old.inputs.get("architecture") != new.inputs.get("architecture"):
        return "the architecture's code has changed"
    return None if durable.read_json(previous.folder / CONFIG)["d_in"] == width else "the rows have another width"


def plan_update(
    previous: Artifact, draft: Draft, memmaps: Mapping[str, Artifact], tables: Mapping[str, units.Table]
) -> Update:
    record, new, seen = record_of(previous), {}, {}
    for number, (source, table) in enumerate(tables.items()):
        before, now = record["sources"][source], memmaps[source].details["source"]
        if any(before.get(key) != now.get(key) for key in _MAKES_ROWS):
            new[source] = 1.0
        elif found := _seen_units(previous, number, draft, f"memmaps/{source}", record["data"][source]):
            is_new, seen[source] = are_new(table["id"], found.path, 0), found
            new[source] = float(table["count"][is_new].sum() / table["count"].sum())
        else:
            new[source] = float(record["data"][source] != memmaps[source].manifest.parts["train"])
    number = record.get("lineage", {}).get("update", 0) + 1
    return Update(number=number, new=new, seen=seen, coefficient=read_history(previous.folder)[-1].get("coefficient"))


def _seen_units(previous: Artifact, number: int, draft: Draft, key: str, trained_on: str) -> SeenUnits | None:
    """Earlier releases listed none, but the store may still have the rows that they trained on."""
    name = units_file(number)
    if name in previous.manifest.files and not previous.fault(name, deep=True):
        return SeenUnits(path=previous.folder / name, digest=previous.manifest.files[name]["digest"])
    for memmap in draft.store.readable_versions(key):
        if memmap.manifest.parts["train"] == trained_on and "stream" not in memmap.details:
            np.save(path := draft.work / f"seen-{number}.npy", units_of(memmap, None)["id"])
            return SeenUnits(path=path, digest=trained_on)
    return None


def advice(lineage: Mapping[str, Any], changes: Mapping[str, Any], key: str) -> str | None:
    """For a version that continued, if so much changed that retraining is better."""
    if "continues" not in lineage:
        return None
    kept, gone = changes.get("kept", 1), changes.get("lost", 0) + changes.get("moved", 0)
    if lineage["new_fraction"] > MOST_NEW:
        cause = f"{lineage['new_fraction']:.0%} of the rows were new"
    elif gone > kept:
        cause = f"Only {kept / (kept + gone):.0%} of the features were kept"
    else:
        return None
    return f"{cause}, so a dictionary of its own would fit them better: `sae-pipeline build --force --select {key}`"
