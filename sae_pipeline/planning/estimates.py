"""Rough rows and disk for a plan, without loading a model."""

from typing import Any, NamedTuple

from sae_pipeline.config.activations import PIXELS, HarvestedSet
from sae_pipeline.config.datasets import ImageDataset
from sae_pipeline.config.project import Project
from sae_pipeline.planning.plan import Plan
from sae_pipeline.pretrained import Pretrained
from sae_pipeline.store.store import Store

_BYTES_PER_TOKEN = 4
_BYTES_PER_PROMPT = 80


class Estimate(NamedTuple):
    """Of the whole asset, of which unchanged segments are reused. None where it cannot be told yet."""

    rows: int | None = None
    size: int | None = None
    width: int | None = None


def estimate(project: Project, plan: Plan) -> dict[str, Estimate]:
    store, found = Store(project.store_path), dict[str, Estimate]()
    for key, node in plan.graph.items():
        scan, current = plan.scans.get(f"files/{node.name}"), store.current(key)
        result = Estimate()
        if current and key not in plan.reasons:
            result = Estimate(
                sum(current.manifest.counts.values()), current.manifest.size, current.details.get("width")
            )
        elif node.stage == "datasets" and scan:
            dataset = project.datasets[node.name]
            sizes = dataset.resolutions if isinstance(dataset, ImageDataset) else []
            result = Estimate(None, scan.files * sum(3 * size**2 for size in sizes) or scan.size)
        elif node.stage in ("shards", "memmaps"):
            config = project.activations[node.name]
            if isinstance(config, HarvestedSet):
                sites = [node.site] if node.stage == "memmaps" else list(config.sites)
                each = [_harvest(project, plan, store, node.name, config, site) for site in sites]
                kept = node.stage == "memmaps" or config.keep_shards
                result = each[0]._replace(size=each[0].size and sum(site.size or 0 for site in each) * kept)
            elif scan and node.stage == "memmaps":
                result = Estimate(None, scan.size // len(config.sites) if hasattr(config, "shards") else 0)
        elif node.stage == "saes":
            sae, sources = project.saes[node.name], [found[parent] for parent in node.parents]
            width = sources[0].width
            result = Estimate(sae.rows, width and 8 * width * (sae.latents or 8 * width))
        found[key] = result
    return found


def _harvest(project: Project, plan: Plan, store: Store, name: str, config: HarvestedSet, site: str) -> Estimate:
    scan, dataset, shards = (
        plan.scans.get(f"files/{config.dataset}"),
        project.datasets[config.dataset],
        store.current(f"shards/{name}"),
    )
    if scan is None:
        return Estimate()
    known = shards.details["sites"].get(site, {}).get("source", {}) if shards else {}
    size = config.resolution or (dataset.resolutions[0] if isinstance(dataset, ImageDataset) else 0)
    layout = known["layout"] if known.get("model") == config.model else _guess_layout(project, config, size)
    if dataset.kind == "text":
        positions = getattr(dataset, "context", 1)
        items = scan.size / _BYTES_PER_TOKEN / positions
    else:
        positions = layout.get("positions")
        items = scan.files if dataset.kind == "images" else scan.size / _BYTES_PER_PROMPT
    if config.positions in ("class", "pooled"):
        positions = 1
    positions = min(filter(None, (positions, config.sample_positions)), default=None)
    rows = positions and round(items * positions * layout.get("timesteps", len(config.timesteps or [0])))
    rows = min(filter(None, (rows, config.max_rows)), default=None)
    width, itemsize = layout.get("width"), 4 if config.dtype == "float32" else 2
    return Estimate(rows, rows * (width * itemsize + 12) if rows and width else None, width)


def _guess_layout(project: Project, config: HarvestedSet, size: int) -> dict[str, Any]:
    """Takes a site to be as wide as the model's residual stream."""
    if config.model == PIXELS:
        side = config.patch_size or 8
        return {"width": 3 * side**2, "positions": (size // side) ** 2}
    folder = project.path(config.model)
    if ":" in config.model:
        return {}
    stated = (
        Pretrained(str(folder) if folder.is_dir() else config.model, config.revision, "").read_json("config.json") or {}
    )
    stated = stated.get("vision_config" if size else "text_config", stated)
    width = next((stated[key] for key in ("hidden_size", "n_embd", "d_model", "dim") if key in stated), None)
    patch = stated.get("patch_size")
    return {"width": width, "positions": (size // patch) ** 2 if isinstance(patch, int) else None}
