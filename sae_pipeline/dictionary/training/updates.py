"""Whether an SAE can continue from its last version, and which of its rows are new."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sae_pipeline.activations.batches.blend import are_new
from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.activations.harvest.streaming import training_units
from sae_pipeline.activations.storage.paired import PairedRows
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.datasets.whole_documents import units_for
from sae_pipeline.dictionary.training.history import read_history
from sae_pipeline.dictionary.training.job import SeenUnits, Update
from sae_pipeline.dictionary.training.records import differences, record_of, widths_of
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.segments import load_table
from sae_pipeline.models.provenance import IMPORTED, Provenance

MOST_NEW = 0.5
"""Beyond this share of new rows, retraining is better."""
_OWN_SPLITS = 0.05
"""Imported sites are each split by themselves, so their shares of new rows differ a little."""


def units_file(number: int) -> str:
    """In an SAE's asset: the ids of the units that its source of that number had."""
    return f"units/{number}.npy"


def units_of(memmaps: Sequence[Artifact], dataset: Artifact | None) -> units.Table:
    """Those of the training rows of a site, or of paired ones. A streamed source comes with its dataset."""
    if dataset:
        details = MemmapDetails.of(memmaps[0])
        provenance = Provenance.read(details.source)
        assert provenance is not None
        items = units_for(provenance.spec(Path()).config, dataset)
        return items.table[training_units(items, (details.stream or {})["needed"])]
    if memmaps[1:]:
        return PairedRows(memmaps, "train").unit_table
    table = load_table(memmaps[0])
    return table.compress((table["split"] == units.TRAIN) & (table["count"] > 0))


def training_data(config: SaeConfig, memmaps: Mapping[str, Artifact]) -> dict[str, str]:
    """The fingerprint of each site's training rows. An imported partner follows another's split, so all rows count."""
    found = {site: memmaps[site].manifest.parts["train"] for site in config.sites}
    for site in found.keys() - config.sources:
        if MemmapDetails.of(memmaps[site]).source["kind"] == IMPORTED:
            found[site] = fingerprint(found[site], memmaps[site].manifest.parts["val"])
    return found


def obstacle(previous: Artifact, draft: Draft, widths: list[int]) -> str | None:
    """Why it cannot continue from that version."""
    old = previous.manifest
    new = draft.manifest
    changed = sorted(key for key in {*old.config, *new.config} if old.config.get(key) != new.config.get(key))
    if changed:
        return f"`{changed[0]}` has changed"
    if old.inputs.get("architecture") != new.inputs.get("architecture"):
        return "the architecture's code has changed"
    if widths_of(previous) == widths:
        return None
    return "the rows have another width"


def plan_update(
    previous: Artifact,
    config: SaeConfig,
    memmaps: Mapping[str, Artifact],
    tables: Mapping[str, units.Table],
    labelled: list[int],
) -> Update:
    record = record_of(previous)
    data = training_data(config, memmaps)
    new = {}
    seen = {}
    changed = set[str]()
    for number, (source, table) in enumerate(tables.items()):
        before = record["sources"][source]
        now = MemmapDetails.of(memmaps[source]).source
        keys = differences(before, now)
        if keys:
            new[source] = 1.0
            changed = changed | keys
        elif source not in config.sources and now["kind"] != IMPORTED:  # it has the units of the one that it follows
            new[source] = 0.0
        elif found := _seen_units(previous, number):
            is_new = are_new(table["id"], found.path, 0)
            seen[source] = found
            new[source] = float(table["count"][is_new].sum() / table["count"].sum())
        else:
            new[source] = float(record["data"][source] != data[source])
    for source in config.sources:
        if any(new[site] > min(new[source] + _OWN_SPLITS, 0.999) for site in config.paired(source)[1:]):
            new[source] = 1.0  # rows that it has seen have other partners now
            seen.pop(source, None)
    number = record.get("lineage", {}).get("update", 0) + 1
    metrics = Measured.of(previous).metrics
    has_moved = config.crosscode and changed == {"identity"}
    return Update(
        number=number,
        labelled=labelled,
        new={source: new[source] for source in config.sources},
        seen={source: seen[source] for source in config.sources if source in seen},
        coefficient=read_history(previous.folder)[-1].get("coefficient"),
        fvu_before=metrics["fvu_typical"] if has_moved else None,
    )


def _seen_units(previous: Artifact, number: int) -> SeenUnits | None:
    name = units_file(number)
    if name not in previous.manifest.files or previous.fault(name, deep=True):
        return None
    return SeenUnits(path=previous.folder / name, digest=previous.manifest.files[name]["digest"])


def advice(lineage: Mapping[str, Any], changes: Mapping[str, Any], key: str) -> str | None:
    """For a version that continued, if so much changed that retraining is better."""
    if "continues" not in lineage:
        return None
    kept = changes.get("kept", 1)
    gone = changes.get("lost", 0) + changes.get("moved", 0)
    if lineage["new_fraction"] > MOST_NEW and not lineage.get("model_moved"):
        cause = f"{lineage['new_fraction']:.0%} of the rows were new"
    elif gone > kept:
        cause = f"Only {kept / (kept + gone):.0%} of the features were kept"
    else:
        return None
    return f"{cause}, so a dictionary of its own would fit them better: `sae-pipeline build --force --select {key}`"
