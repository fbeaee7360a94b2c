"""`shards/<set>`: a set's rows at all its sites, in webdataset tars. Each kind of source has its own node."""

from collections.abc import Iterator
from functools import singledispatch

from sae_pipeline.config.project import Project
from sae_pipeline.config.set_section import SetSection
from sae_pipeline.pipeline.stage import Node, Stage


@singledispatch
def shard_nodes(config: SetSection, name: str, project: Project) -> list[Node]:
    """A module in `sources/` registers its kind of set, if that has shards."""
    return []


class Shards(Stage):
    name, order, icon = "shards", 3, "webdataset"

    def nodes(self, project: Project) -> Iterator[Node]:
        for name, config in project.activations.items():
            yield from shard_nodes(config, name, project)


STAGE = Shards()
