"""A harvest's rows, disk and time, from the model's own shapes."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from sae_pipeline.activations.details import SiteRows, item_size
from sae_pipeline.config.activations import STREAM_ROWS, HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.footprint import model_memory
from sae_pipeline.engine.identities import Identities, loadable
from sae_pipeline.engine.pipeline.stage import Estimate, Estimating

if TYPE_CHECKING:
    from sae_pipeline.models.adapter import ModelSpec

_BYTES_PER_PLACE = 12
"""Each row is stored with its item, position and timestep."""
_SHARE_WITH_ROLES = 0.5
_WRITTEN_PER_SECOND = 250e6


class SetForecast(NamedTuple):
    sites: Mapping[str, SiteRows]
    times_copying: bool = False
    """The rows are copied from shards to memmaps, and `plan` was asked how long that takes."""


def estimate_harvest(name: str, project: Project, asked: Estimating) -> Estimate:
    config = project.activations[name]
    assert isinstance(config, HarvestedSet)
    data = asked.earlier[f"datasets/{config.dataset}"]
    dataset = project.datasets[config.dataset]
    if not data.rows:
        return Estimate()
    layouts, parameters = _layouts(name, config, project, asked.identities)
    tokens = data.tokens or data.rows * (dataset.positions_per_item() or 0)
    timing = model_timing(name, project, asked, tokens / data.rows) if asked.measures else {}
    likely = "bfloat16" if asked.device().startswith("cuda") else "float32"
    precision = timing.get("precision") or config.precision.replace("auto", likely)
    model_bytes = 0 if config.device_map else parameters * item_size(precision)
    sites = {}
    items_run = 0.0
    for site, layout in layouts.items():
        if layout["positions"]:
            each = layout["positions"] - layout["leading"]
        else:
            each = max(tokens / data.rows - 1, 1)
        each *= _SHARE_WITH_ROLES if config.roles else 1
        each = 1 if config.positions in ("class", "pooled") else min(each, config.sample_positions or each)
        each *= layout["timesteps"]
        rows = min(data.rows * each, config.max_rows or float("inf"))
        val = min(rows * dataset.val_fraction, config.max_val_rows)
        train = min(data.rows * each * (1 - dataset.val_fraction), rows - val)
        stored = train if config.cache else min(train, config.sample_rows or STREAM_ROWS)
        stream = None
        if config.is_streamed:
            items = max(round(train / each), 1)
            context = dataset.positions_per_item() or each
            round_items = max(
                round((config.round_rows or STREAM_ROWS) / max(context if tokens and each > 1 else each, 1)), 1
            )
            stream = {
                "rows": round(train),
                "items": items,
                "round_items": round_items,
                "model_bytes": model_bytes,
            }
        counts = {"train": round(stored), "val": round(val)}
        sites[site] = SiteRows(width=layout["width"], dtype=config.dtype, counts=counts, stream=stream)
        items_run = max(items_run, (stored + val) / each)
    size = sum(_stored_bytes(site) for site in sites.values())
    seconds = (
        timing["load"] + timing["item"] * items_run / config.devices + size / _WRITTEN_PER_SECOND if timing else None
    )
    rows = max(sum(site.counts.values()) for site in sites.values())
    forecast = SetForecast(sites, times_copying=config.keep_shards and asked.measures)
    return Estimate(
        rows, size * config.keep_shards, memory=model_memory(model_bytes), seconds=seconds, forecast=forecast
    )


def estimate_site(harvest: Estimate, site: str) -> Estimate:
    forecast: SetForecast | None = harvest.forecast
    if forecast is None or site not in forecast.sites:
        return Estimate()
    rows = forecast.sites[site]
    size = _stored_bytes(rows)
    seconds = size / _WRITTEN_PER_SECOND if forecast.times_copying else None
    return Estimate(sum(rows.counts.values()), size, rows.width, seconds=seconds, forecast=rows)


def _stored_bytes(site: SiteRows) -> int:
    return sum(site.counts.values()) * (site.width * item_size(site.dtype) + _BYTES_PER_PLACE)


def _spec(name: str, config: HarvestedSet, project: Project, identities: Identities) -> "ModelSpec":
    from sae_pipeline.models.adapter import ModelSpec
    from sae_pipeline.models.loading import native_resolution

    where = f"activations.{name}"
    dataset = project.datasets[config.dataset]
    identity = loadable(identities.model(config, where), config.model, config.revision, project.path(config.model))
    spec = ModelSpec(config, identity, project.root, where, dataset.kind, {})
    listed = dataset.image_sizes()
    if not listed:
        return spec
    size = config.resolution or native_resolution(spec)
    return dataclasses.replace(spec, resolution=size if size in listed else listed[0])


def _layouts(name: str, config: HarvestedSet, project: Project, identities: Identities) -> tuple[dict[str, Any], int]:
    from sae_pipeline.models.listing import site_layouts

    layouts, parameters = site_layouts(_spec(name, config, project, identities))
    return {site: dataclasses.asdict(layout) for site, layout in layouts.items()}, parameters


def model_timing(name: str, project: Project, asked: Estimating, length: float) -> dict[str, Any]:
    """Seconds to `load` it, for an `item` up to the last site and for a `whole` one, and its `precision`."""
    if (name, "model") not in asked.timings:
        from sae_pipeline.models.timing import time_model

        config = project.activations[name]
        assert isinstance(config, HarvestedSet)
        spec = _spec(name, config, project, asked.identities)
        asked.timings[name, "model"] = time_model(spec, asked.device(), round(length), asked.identities.log)
    return dict(asked.timings[name, "model"])
