"""Sets that are imported from array files."""

from pathlib import Path

from sae_pipeline.config.imported_sets import ArraySet
from sae_pipeline.config.project import Project
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.stage import Build, Node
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

    def import_file(self, build: Build, path: Path, digest: str) -> None:
        from sae_pipeline.activations.imports.arrays import import_array

        import_array(build.draft(self.key), self._config, self.site, path, digest, build.runtime)
