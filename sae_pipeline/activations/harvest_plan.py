"""Deciding what a harvest must hold: each site's layout, precision and units."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sae_pipeline.activations.caps import capped_counts
from sae_pipeline.activations.feed import Feed
from sae_pipeline.config.activations import HarvestedSet, Site
from sae_pipeline.config.project import Project
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.models.hooks import PROBE_ITEMS, capture
from sae_pipeline.models.loading import native_resolution
from sae_pipeline.models.positions import Layout, row_counts
from sae_pipeline.models.precision import choose_precision
from sae_pipeline.models.subject import Items, ModelSpec, Subject
from sae_pipeline.runtime import Runtime
from sae_pipeline.store import units
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.store import Store
from sae_pipeline.store.units import Table

_TEXT_FACTS = ("context", "prefix", "suffix", "special_ids", "pad_id", "vocabulary", "vocabulary_size", "tokenizer")
_NOT_PER_ROW = {"sites", "max_rows", "max_val_rows", "keep_shards", "precision", "resolution"}


@dataclass
class SitePlan:
    site: Site
    layout: Layout
    precision: str
    recipe: str
    source: dict[str, Any]
    """How the rows were made, for those who later run the model at this site."""
    numbers: np.ndarray
    """Of its units in the dataset's table."""
    wanted: Table


def model_spec(project: Project, store: Store, name: str, identity: str, dataset: DatasetUnits) -> ModelSpec:
    config = project.activations[name]
    assert isinstance(config, HarvestedSet)
    text = {key: dataset.artifact.details[key] for key in _TEXT_FACTS} if dataset.kind == "text" else {}
    if text:
        text["tokenizer_identity"] = dataset.artifact.manifest.inputs["tokenizer"]
    spec = ModelSpec(config, identity, project.root, f"activations.{name}", dataset.kind, text)
    if dataset.kind != "images":
        return spec
    listed = dataset.artifact.manifest.config["resolutions"]
    if config.resolution and config.resolution not in listed:
        raise ConfigError(
            f"{spec.where}.resolution: datasets.{config.dataset} has {listed}, not {config.resolution}. "
            "Add it to `resolutions`."
        )
    size = config.resolution or store.pin(["resolution", identity], lambda: native_resolution(spec))
    return dataclasses.replace(spec, resolution=size if size in listed else listed[0])


def plan_sites(
    feed: Feed, store: Store, stage: str, load: Callable[[str], Subject], runtime: Runtime, known: dict[str, Table]
) -> dict[str, SitePlan]:
    """Loads the model only for sites that the store has not seen. `known` has earlier tables by recipe."""
    spec, config, dataset = feed.spec, feed.spec.config, feed.dataset
    policy = {key: value for key, value in config.settings().items() if key not in _NOT_PER_ROW}
    items_recipe = dataset.artifact.manifest.parts[str(spec.resolution or "items")]
    bases = {
        name: fingerprint(stage, spec.identity, items_recipe, policy, site.settings())
        for name, site in config.sites.items()
    }
    precisions = _precisions(feed, store, bases, load, runtime)

    @functools.cache
    def probe(precision: str) -> dict[str, dict[str, Any]]:
        subject, items = load(precision), feed.first(1 if spec.kind == "prompts" else PROBE_ITEMS)
        signals = capture(subject, config.sites, items).items()
        return {name: dataclasses.asdict(Layout.of(subject, name, signal, items)) for name, signal in signals}

    plans = {}
    for name, site in config.sites.items():
        precision = precisions[name]
        layout = Layout(**store.pin(["layout", bases[name]], lambda: probe(precision)[name]))  # noqa: B023
        recipe = fingerprint(bases[name], precision)
        counts = _counts(feed, layout, known.get(recipe))
        numbers = np.flatnonzero(counts)
        wanted = dataset.table[numbers]
        wanted["count"] = counts[numbers]
        if not (wanted["split"] == units.TRAIN).any():
            raise DataError(f"{spec.where}.sites.{name}: the token policy leaves no rows. Add text, or set `keep`.")
        source = {
            "set": spec.where.removeprefix("activations."),
            "model": config.model,
            "weights": config.weights,
            "identity": spec.identity,
            "precision": precision,
            "site": site.settings(),
            "policy": policy,
            "layout": dataclasses.asdict(layout),
            "dataset": config.dataset,
            "items": items_recipe,
            "kind": spec.kind,
            "text": spec.text,
            "resolution": spec.resolution,
            "resize": dataset.artifact.manifest.config.get("resize"),
        }
        plans[name] = SitePlan(site, layout, precision, recipe, source, numbers, wanted)
    return plans


def _precisions(
    feed: Feed, store: Store, bases: dict[str, str], load: Callable[[str], Subject], runtime: Runtime
) -> dict[str, str]:
    """A site keeps the precision that it was first given, so that adding another site changes none of its rows."""
    config = feed.spec.config
    if config.precision != "auto":
        return dict.fromkeys(bases, config.precision)
    pinned = {name: store.pinned(["precision", base]) for name, base in bases.items()}

    @functools.cache
    def choose() -> str:
        if "float32" in pinned.values():
            return "float32"
        new = {name: config.sites[name] for name in bases if pinned[name] is None}
        return choose_precision(load, new, feed.first(8 if feed.spec.kind == "text" else 4), runtime.log)

    return {name: store.pin(["precision", base], choose) for name, base in bases.items()}


def _counts(feed: Feed, layout: Layout, earlier: Table | None) -> np.ndarray:
    spec, table = feed.spec, feed.dataset.table
    counts = np.full(len(table), -1)
    if layout.positions:
        counts = table["count"] * int(row_counts(spec, layout, Items(None, [0])))
    elif earlier is not None:
        # The last unit of each split may have been cut short.
        whole = np.concatenate([earlier[earlier["split"] == split][:-1] for split in (units.TRAIN, units.VAL)])
        place = units.find(table["id"], whole["id"])
        counts[place[place >= 0]] = whole["count"][place >= 0]

    def rows_in(unit: int) -> int:
        if counts[unit] < 0:
            counts[unit] = row_counts(spec, layout, Items.of(spec, *feed.load([unit]))).sum()
        return int(counts[unit])

    share = feed.dataset.artifact.details["val_share"]
    return capped_counts(table, rows_in, spec.config.max_rows, spec.config.max_val_rows, share)
