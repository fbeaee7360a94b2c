"""Building `memmaps/<set>/<site>` from shards."""

from typing import Any

import numpy as np

from sae_pipeline.activations.formats import MOMENTS, NpyFormat
from sae_pipeline.activations.moments import Moments
from sae_pipeline.activations.shard_reader import SiteShards
from sae_pipeline.config.activations import ShardSet
from sae_pipeline.config.project import Project
from sae_pipeline.config.sources import raw_source
from sae_pipeline.errors import DataError
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.store import units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.draft import Draft
from sae_pipeline.store.origins import Origins
from sae_pipeline.store.segments import Collection

STATS = "stats.npy"
_FLOAT16_FULL_PRECISION = 2.0**-14


def build_memmap(draft: Draft, project: Project, shards: Artifact, runtime: Runtime) -> None:
    _, name, site = draft.key.split("/")
    roots = raw_source(project, name).roots if isinstance(project.activations[name], ShardSet) else {}
    source = SiteShards(shards, site, roots)
    table = source.table
    collection = Collection(draft, "", source.facts["recipe"], NpyFormat(), project.segment_bytes)
    lacking = np.flatnonzero(collection.lacks(table))
    computed = int(table["count"][lacking].sum())
    progress = Progress(runtime.log, f"Converting {draft.key}", computed, "rows")
    for unit in lacking.tolist():
        collection.sink.add(table["id"][unit], int(table["split"][unit]), source.read(unit))
        progress.advance(int(table["count"][unit]))
    for file in ("origins.npy", "paths.jsonl"):
        draft.link(shards.checked(f"{site}/{file}"), file, shards.manifest.files[f"{site}/{file}"])
    names = Origins(shards, site).paths if roots else []
    finish_memmap(draft, collection.assemble(table), source.facts, computed, ", ".join(names[:3]))


def finish_memmap(
    draft: Draft,
    table: units.Table,
    facts: dict[str, Any],
    computed: int,
    files: str = "",
    train: Moments | None = None,
) -> None:
    """Adds the training split's statistics, from its segments unless given, and fills in the manifest."""
    manifest = draft.manifest
    train = train or Moments.merge(
        Moments.from_array(np.load(draft.folder / segment["files"][MOMENTS]))
        for segment in manifest.collections[""]["segments"]
        if segment["split"] == units.TRAIN
    )
    if not train.variance.any():
        raise DataError(
            f"{draft.key}: the training rows{files and f' from {files}'} are constant, so there is nothing to learn. "
            "Check the site and the data."
        )
    if facts["dtype"] == "float16" and np.sqrt(train.variance.mean()) < _FLOAT16_FULL_PRECISION:
        manifest.warnings.append("The rows are so small that float16 loses precision. Set `dtype: bfloat16`.")
    np.save(draft.folder / STATS, train.to_array())
    manifest.counts = units.split_counts(table)
    manifest.work = {"computed": computed, "reused": sum(manifest.counts.values()) - computed}
    manifest.details |= {key: facts[key] for key in ("width", "dtype", "source")}
    manifest.details["scale"] = float(train.variance.mean() ** -0.5)
    for split, name in enumerate(units.SPLITS):
        manifest.parts[name] = fingerprint(facts["recipe"], units.content_digest(table[table["split"] == split]))
