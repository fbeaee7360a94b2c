"""`shards/<set>`: a set's rows at all its sites, in webdataset tars. Each kind of source has its own node."""

from collections.abc import Iterator
from importlib import import_module

from sae_pipeline.config.project import Project
from sae_pipeline.config.sets import source_module
from sae_pipeline.engine.pipeline.stage import Node, Stage


class Shards(Stage):
    name = "shards"
    order = 3
    icon = "webdataset"

    def nodes(self, project: Project) -> Iterator[Node]:
        for name, config in project.activations.items():
            yield from import_module(source_module(config)).shard_nodes(config, name, project)


STAGE = Shards()
