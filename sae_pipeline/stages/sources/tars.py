"""Sets that are imported from another tool's webdataset tars."""

from pathlib import Path

from sae_pipeline.config.imported_sets import ShardSet
from sae_pipeline.config.paths import labelled_paths
from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages import shards
from sae_pipeline.stages.lost_data import check_data_not_lost
from sae_pipeline.stages.memmaps import MemmapNode


def shard_nodes(config: ShardSet, name: str, project: Project) -> list[Node]:
    return [TarIndex(name, config)]


def memmap_nodes(config: ShardSet, name: str, project: Project) -> list[Node]:
    return [TarRows(name, site, config, project.root) for site in config.sites]


class TarIndex(Node):
    description = "An index of the imported tars."

    def __init__(self, name: str, config: ShardSet) -> None:
        super().__init__(shards.STAGE, name, config.settings(), [f"files/{name}"])
        self._config = config
        self.where = f"activations.{name}"

    def check_replacement(self, current: Manifest, new: Manifest) -> None:
        check_data_not_lost(self, current, new)

    def build(self, build: Build) -> None:
        from sae_pipeline.activations.imports.tars import import_shards

        files = build.parent(self.parents[0])
        import_shards(build.draft(self.key), self._config, build.identities.root, files, build.runtime)


class TarRows(MemmapNode):
    def __init__(self, name: str, site: str, config: ShardSet, root: Path) -> None:
        super().__init__(name, site, f"shards/{name}")
        self._files = f"files/{name}"
        self._config = config
        self._root = root

    def imported_folders(self) -> dict[str, Path]:
        return labelled_paths(self._root, self._config.shards)

    def estimate(self, asked: Estimating) -> Estimate:
        scan = asked.identities.scans.get(self._files)
        return Estimate(size=scan.size // len(self._config.sites) if scan else None)
