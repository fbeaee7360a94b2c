"""Sets that are imported from array files."""

import math
from pathlib import Path

from sae_pipeline.activations.details import SiteRows
from sae_pipeline.config.imported_sets import ArraySet
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.config.project import Project
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.stages.sources.one_file import SiteFromFile


def shard_nodes(config: ArraySet, name: str, project: Project) -> list[Node]:
    """An array is mapped where it lies, so it needs no shards."""
    return []


def memmap_nodes(config: ArraySet, name: str, project: Project) -> list[Node]:
    return [ImportedArray(name, site, config) for site in config.arrays]


class ImportedArray(SiteFromFile):
    def __init__(self, name: str, site: str, config: ArraySet) -> None:
        array = config.arrays[site]
        super().__init__(name, site, array.path, config.settings() | array.settings())
        self._config = config

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        """The manifest records the path, since the file may be mapped where it lies."""
        return {"location": fingerprint(self.written_path)} | super().outside_inputs(identities)

    def estimate(self, asked: Estimating) -> Estimate:
        """From the file's header."""
        from sae_pipeline.activations.imports.array_files import find_array

        path = resolve_path(asked.identities.root, self.written_path)
        file = find_array(path, self._config.arrays[self.site].tensor)
        count = math.prod(file.shape[:-1])
        held_out = round(count * self._config.val_fraction)
        rows = SiteRows(width=file.shape[-1], dtype=file.dtype, counts={"train": count - held_out, "val": held_out})
        return Estimate(count, width=rows.width, forecast=rows)

    def import_file(self, build: Build, path: Path, digest: str) -> None:
        from sae_pipeline.activations.imports.arrays import import_array

        import_array(build.draft(self.key), self._config, self.site, path, digest, build.runtime)
