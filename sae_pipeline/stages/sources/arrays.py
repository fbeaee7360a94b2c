"""Sets that are imported from array files."""

from sae_pipeline.config.datasets import RULES, RULES_INPUT
from sae_pipeline.config.imported_sets import ArraySet
from sae_pipeline.config.project import Project
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.stage import Build, Node
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.lost_data import check_data_not_lost
from sae_pipeline.stages.memmaps import MemmapNode


def shard_nodes(config: ArraySet, name: str, project: Project) -> list[Node]:
    """An array is mapped where it lies, so it needs no shards."""
    return []


def memmap_nodes(config: ArraySet, name: str, project: Project) -> list[Node]:
    return [ImportedArray(name, site, config) for site in config.arrays]


class ImportedArray(MemmapNode):
    description = "Imported rows, with their statistics."

    def __init__(self, name: str, site: str, config: ArraySet) -> None:
        super().__init__(name, site, f"files/{name}", config.settings() | config.arrays[site].settings())
        self._config = config

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        """The manifest records the path, since the file may be mapped where it lies."""
        location = fingerprint(self._config.arrays[self.site].path)
        return {"location": location, RULES_INPUT: RULES}

    def check_replacement(self, current: Manifest, new: Manifest) -> None:
        check_data_not_lost(self, current, new)

    def build(self, build: Build) -> None:
        from sae_pipeline.activations.imports.arrays import import_array

        files = build.parent(self.parents[0])
        import_array(build.draft(self.key), self._config, self.site, build.identities.root, files, build.runtime)
