"""One site of a published `shards/<set>`, unit by unit, whether harvested or imported."""

from pathlib import Path

import numpy as np

from sae_pipeline.activations.details import SetDetails
from sae_pipeline.activations.storage.formats import TarFormat
from sae_pipeline.activations.storage.rows import Rows
from sae_pipeline.config.paths import labelled_paths
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.segments import load_table, segment_paths
from sae_pipeline.errors import ConfigError, StoreError, suggest


class SiteShards:
    def __init__(self, shards: Artifact, site: str, roots: dict[str, Path]) -> None:
        """`roots` are the run folders of an imported set."""
        sites = SetDetails.of(shards.expect("shards")).sites
        if site not in sites:
            raise ConfigError(f"{shards.manifest.key} has no site {site!r}. {suggest(site, sites)}")
        if not shards.manifest.config.get("keep_shards", True):
            raise StoreError(f"{shards.manifest.key} was built with `keep_shards: false`. Read its memmaps.")
        self._shards = shards
        self._site = site
        self._roots = roots
        self.facts = sites[site]
        self.table = load_table(shards, site)
        self._paths: dict[int, dict[str, Path]] = {}
        self._records = []
        if roots:
            from sae_pipeline.activations.imports.tars import read_records  # only imported tars need torch

            self._records = read_records(shards, site)

    def record_keys(self) -> units.Ids:
        """For each unit of imported tars."""
        by_module = "module" in self.facts.source["site"]
        return np.array([record.key(by_module) for record in self._records], units.ID)

    def read(self, unit: int) -> Rows:
        if self._records:
            axis = self.facts.source["site"].get("channel_axis")
            return self._records[unit].load(self._roots, axis, self.facts.dtype)
        entry = self.table[unit]
        segment = int(entry["segment"])
        if segment not in self._paths:
            self._paths[segment] = segment_paths(self._shards, self._site, segment, deep=True)
        return TarFormat().read(self._paths[segment], int(entry["offset"]), int(entry["count"]))


def recorded_roots(shards: Artifact, project_root: Path) -> dict[str, Path]:
    return labelled_paths(project_root, SetDetails.of(shards).folders or [])
