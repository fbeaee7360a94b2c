"""Sets that are harvested from a model."""

from contextlib import nullcontext

from sae_pipeline.activations.details import SetDetails, SiteSize
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.footprint import Footprint, check_fit
from sae_pipeline.engine.cluster.calls import Call, calling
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
        self.parts = self.machines = config.cluster.nodes if config.cache else 1
        self.earlier_versions = int(config.keep_shards)
        self.less_disk = (
            "set `cache: false`, or `max_rows`" if config.cache else "lower `sample_rows` and `max_val_rows`"
        )

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        return {"model": identities.model(self.config, self.where)}

    def build(self, build: Build) -> None:
        from sae_pipeline.activations.harvest.build import harvest

        draft = build.draft(self.key)
        call = Call(kind="part", keys=[self.key], nodes=self.parts)
        with calling(draft.store, call) if build.part == 0 else nullcontext():
            harvest(
                draft,
                self.config,
                build.identities.root,
                build.parent(self.parents[0]),
                build.runtime,
                memmap_draft=lambda site: build.draft(f"memmaps/{self.name}/{site}"),
                check_fit=self._check_fit,
            )

    def _check_fit(self, sizes: dict[str, SiteSize], device: str) -> None:
        from sae_pipeline.engine.hardware import room_on

        own = {f"{self.name}/{site}": size for site, size in sizes.items()}
        room = room_on(device, 1, self.project.device_memory)
        for name, sae in self.project.saes.items():
            if not sae.checkpoint and (sources := {source: own[source] for source in sae.sites if source in own}):
                devices = max(sae.devices, 1 if self.config.cache else self.devices)
                ranks = devices * self.project.cluster_of(name).nodes
                footprint = Footprint.within(room, ranks, sae, sources, device.startswith("cuda"))
                check_fit(f"saes.{name}", footprint, device, room)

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
