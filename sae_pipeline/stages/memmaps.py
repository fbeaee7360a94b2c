"""`memmaps/<set>/<site>`: one site's rows for random access, with their statistics."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from sae_pipeline.activations.details import MemmapDetails, SiteRows
from sae_pipeline.config.project import Project
from sae_pipeline.config.sets import source_module
from sae_pipeline.engine.pipeline.checks import FINITE, NOT_EMPTY, Check, Verdict
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Node, Stage
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import StoreError


class Memmaps(Stage):
    name = "memmaps"
    order = 4
    icon = "numpy"
    key_parts = 3

    def nodes(self, project: Project) -> Iterator[Node]:
        for name, config in project.activations.items():
            yield from import_module(source_module(config)).memmap_nodes(config, name, project)


STAGE = Memmaps()


class MemmapNode(Node):
    """By default it converts a site of the set's shards."""

    description = "Rows to train on, with their statistics."
    facts = ("width", "dtype", "scale")

    def __init__(self, name: str, site: str, parent: str, settings: dict[str, Any] | None = None) -> None:
        super().__init__(STAGE, f"{name}/{site}", settings or {}, [parent])
        self.site = site
        self.where = f"activations.{name}"

    def parent_input(self, parent: Manifest) -> str:
        if self.site not in parent.parts:
            raise StoreError(f"{parent.key} was built without the site {self.site!r}. Materialize it first.")
        return parent.parts[self.site]

    def checks(self) -> list[Check]:
        return [NOT_EMPTY, FINITE, Check("rows_differ", "No single row makes up much of the data.", _differ, "warn")]

    def describe(self, current: Manifest) -> Estimate:
        stored = MemmapDetails.of(current)
        rows = SiteRows(width=stored.width, dtype=stored.dtype, stream=stored.stream, counts=current.counts)
        return super().describe(current)._replace(forecast=rows)

    def imported_folders(self) -> dict[str, Path]:
        """Where the shards' tars lie, if that is outside the store."""
        return {}

    def build(self, build: Build) -> None:
        from sae_pipeline.activations.conversion import convert_shards

        shards = build.parent(self.parents[0])
        convert_shards(build.draft(self.key), shards, self.site, self.imported_folders(), build.runtime)


def _differ(manifest: Manifest) -> Verdict:
    found = MemmapDetails.of(manifest).repeated_row
    return not found, found or "No repeated row was found"
