"""What every source shares that reads each site's rows from one file."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from sae_pipeline.config.datasets import RULES, RULES_INPUT
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.stage import Build
from sae_pipeline.engine.store.listing import read_listing
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.lost_data import check_data_not_lost
from sae_pipeline.stages.memmaps import MemmapNode


class SiteFromFile(MemmapNode):
    """One site's rows. The build stops if the file has lost most of its rows, or changes while it is read.

    The set's `raw_files` must list the file under the site's name.
    """

    description = "Imported rows, with their statistics."

    def __init__(self, name: str, site: str, path: str, settings: dict[str, Any]) -> None:
        """`name` is the set's, and `path` is as the project file spells it."""
        super().__init__(name, site, f"files/{name}", settings)
        self.written_path = path

    @abstractmethod
    def import_file(self, build: Build, path: Path, digest: str) -> None:
        """Fills `build.draft(self.key)` from the file. `digest` is the hash of its content."""

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        return {RULES_INPUT: RULES}

    def check_replacement(self, current: Manifest, new: Manifest) -> None:
        check_data_not_lost(self, current, new)

    def build(self, build: Build) -> None:
        listed = next(file for file in read_listing(build.parent(self.parents[0])) if file.root == self.site)
        path = resolve_path(build.identities.root, self.written_path)
        self.import_file(build, path, listed.digest)
        listed.confirm(path)
