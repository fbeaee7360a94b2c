"""Building `memmaps/<set>/<site>` from shards."""

from pathlib import Path

import numpy as np

from sae_pipeline.activations.site_shards import SiteShards
from sae_pipeline.activations.storage.formats import NpyFormat
from sae_pipeline.activations.storage.memmaps import RECORD_KEYS, finish_memmap
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable, records
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.origins import Origins
from sae_pipeline.engine.store.segments import Collection


def convert_shards(draft: Draft, shards: Artifact, site: str, roots: dict[str, Path], runtime: Runtime) -> None:
    """`roots` are the run folders of an imported set."""
    stored = SiteShards(shards, site, roots)
    table = stored.table
    collection = Collection(draft, "", stored.facts.producer, NpyFormat())
    lacking = np.flatnonzero(collection.lacks(table))
    computed = int(table["count"][lacking].sum())
    progress = Progress(runtime.log, f"Converting {draft.key}", computed, "rows")
    for unit in lacking.tolist():
        collection.sink.add(table["id"][unit], int(table["split"][unit]), stored.read(unit))
        progress.advance(int(table["count"][unit]))
    has_records = f"{site}/{records.TABLE}" in shards.manifest.files
    for file in ("origins.npy", "paths.jsonl", *((records.TABLE, records.FILES) if has_records else ())):
        draft.link(shards.checked(f"{site}/{file}"), file, shards.manifest.files[f"{site}/{file}"])
    if roots:
        durable.write_array(draft.folder / RECORD_KEYS, stored.record_keys())
    names = Origins(shards, site).paths if roots else []
    finish_memmap(draft, collection.assemble(table), stored.facts, computed, ", ".join(names[:3]))
