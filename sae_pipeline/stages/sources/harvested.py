"""Sets that are harvested from a model."""

from collections.abc import Mapping
from typing import Any

from sae_pipeline.config.activations import PIXELS, HarvestedSet
from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.config.project import Project
from sae_pipeline.errors import ConfigError
from sae_pipeline.identities import Identities
from sae_pipeline.pipeline.stage import Build, Estimate, Node
from sae_pipeline.pretrained import Pretrained
from sae_pipeline.stages import shards
from sae_pipeline.stages.memmaps import MemmapNode, memmap_nodes

_BYTES_PER_PLACE = 12
"""Each row is stored with its item, position and timestep."""


@shards.shard_nodes.register
def _shards(config: HarvestedSet, name: str, project: Project) -> list[Node]:
    return [Harvest(name, config, project.datasets[config.dataset])]


@memmap_nodes.register
def _memmaps(config: HarvestedSet, name: str, project: Project) -> list[Node]:
    harvest = Harvest(name, config, project.datasets[config.dataset])
    return [HarvestedRows(harvest, site) for site in config.sites]


class Harvest(Node):
    """With `keep_shards: false` it holds no rows, and its step writes them straight into the memmaps."""

    description = "The model's activations at each site."

    def __init__(self, name: str, config: HarvestedSet, dataset: Dataset) -> None:
        super().__init__(shards.STAGE, name, config.settings(), [f"datasets/{config.dataset}"])
        self.config, self._dataset, self.where = config, dataset, f"activations.{name}"
        self.input_names = config.model_dump(include={"dataset", "model", "revision", "weights"})
        self.devices, self.earlier_versions = config.devices, int(config.keep_shards)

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
        )

    def estimate(self, identities: Identities, earlier: Mapping[str, Estimate]) -> Estimate:
        sites = [self.estimate_site(identities, site) for site in self.config.sites]
        return sites[0]._replace(size=sites[0].size and sum(site.size or 0 for site in sites) * self.config.keep_shards)

    def estimate_site(self, identities: Identities, site: str) -> Estimate:
        config, dataset = self.config, self._dataset
        if (scan := identities.scans.get(f"files/{config.dataset}")) is None:
            return Estimate()
        built = identities.store.current(self.key)
        known = built.details["sites"].get(site, {}).get("source", {}) if built else {}
        layout = known["layout"] if known.get("model") == config.model else self._guess_layout(identities)
        positions = dataset.positions_per_item() or layout.get("positions")
        if config.positions in ("class", "pooled"):
            positions = 1
        positions = min(filter(None, (positions, config.sample_positions)), default=None)
        timesteps = layout.get("timesteps", len(config.timesteps or [0]))
        rows = positions and round(dataset.estimate_items(scan.files, scan.size) * positions * timesteps)
        rows = min(filter(None, (rows, config.max_rows)), default=None)
        width, itemsize = layout.get("width"), 4 if config.dtype == "float32" else 2
        return Estimate(rows, rows * (width * itemsize + _BYTES_PER_PLACE) if rows and width else None, width)

    def _guess_layout(self, identities: Identities) -> dict[str, Any]:
        """Takes a site to be as wide as the model's residual stream."""
        config = self.config
        size = config.resolution or next(iter(self._dataset.image_sizes()), 0)
        if config.model == PIXELS:
            side = config.patch_size or 8
            return {"width": 3 * side**2, "positions": (size // side) ** 2}
        if ":" in config.model:
            return {}
        folder = resolve_path(identities.root, config.model)
        model = Pretrained(str(folder) if folder.is_dir() else config.model, config.revision, self.where)
        try:
            stated = model.read_json("config.json") or {}
        except ConfigError:  # the build will say why
            return {}
        stated = stated.get("vision_config" if size else "text_config", stated)
        width = next((stated[key] for key in ("hidden_size", "n_embd", "d_model", "dim") if key in stated), None)
        patch = stated.get("patch_size")
        return {"width": width, "positions": (size // patch) ** 2 if isinstance(patch, int) else None}


class HarvestedRows(MemmapNode):
    def __init__(self, harvest: Harvest, site: str) -> None:
        super().__init__(harvest.name, site, harvest.key)
        self._harvest = harvest
        if not harvest.config.keep_shards:
            self.step, self.earlier_versions = harvest.key, 0

    def estimate(self, identities: Identities, earlier: Mapping[str, Estimate]) -> Estimate:
        return self._harvest.estimate_site(identities, self.site)
