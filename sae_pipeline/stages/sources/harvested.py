"""Sets that are harvested from a model."""

from sae_pipeline.activations.details import SetDetails, SiteSize
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.footprint import Footprint, check_fit
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages import shards
from sae_pipeline.stages.memmaps import MemmapNode
from sae_pipeline.stages.sources.estimates import SetForecast, estimate_harvest, estimate_site


def shard_nodes(config: HarvestedSet, name: str, project: Project) -> list[Node]:
    return [Harvest(name, config, project)]


def memmap_nodes(config: HarvestedSet, name: str, project: Project) -> list[Node]:
    harvest = Harvest(name, config, project)
    return [HarvestedRows(harvest, site) for site in config.sites]


class Harvest(Node):
    """With `keep_shards: false` it holds no rows, and its step writes them straight into the memmaps."""

    description = "The model's activations at each site."

    def __init__(self, name: str, config: HarvestedSet, project: Project) -> None:
        super().__init__(shards.STAGE, name, config.settings(), [f"datasets/{config.dataset}"])
        self.config = config
        self.project = project
        self.where = f"activations.{name}"
        self.input_names = config.model_dump(include={"dataset", "model", "revision", "weights"})
        self.devices = config.leased_devices or 1
        self.earlier_versions = int(config.keep_shards)
        self.less_disk = (
            "set `cache: false`, or `max_rows`" if config.cache else "lower `sample_rows` and `max_val_rows`"
        )

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        return {"model": identities.model(self.config, self.where)}

    def build(self, build: Build) -> None:
        from sae_pipeline.activations.harvest.build import harvest

        harvest(
            build.draft(self.key),
            self.config,
            build.identities.root,
            build.parent(self.parents[0]),
            build.runtime,
            memmap_draft=lambda site: build.draft(f"memmaps/{self.name}/{site}"),
            check_fit=self._check_fit,
        )

    def _check_fit(self, sizes: dict[str, SiteSize], device: str) -> None:
        from sae_pipeline.engine.hardware import device_memory

        own = {f"{self.name}/{site}": size for site, size in sizes.items()}
        room = self.project.device_memory or device_memory(device)
        for name, sae in self.project.saes.items():
            if not sae.checkpoint and (sources := {source: own[source] for source in sae.sites if source in own}):
                check_fit(f"saes.{name}", Footprint.of(sae, sources, device.startswith("cuda")), device, room)

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_harvest(self.name, self.project, asked)

    def describe(self, current: Manifest) -> Estimate:
        return super().describe(current)._replace(forecast=SetForecast(SetDetails.of(current).sites))


class HarvestedRows(MemmapNode):
    def __init__(self, harvest: Harvest, site: str) -> None:
        super().__init__(harvest.name, site, harvest.key)
        self._harvest = harvest
        self.less_disk = harvest.less_disk
        if not harvest.config.keep_shards:
            self.step = harvest.key
            self.earlier_versions = 0

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_site(asked.earlier[self._harvest.key], self.site)
