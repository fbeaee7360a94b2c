"""Deciding what a harvest must hold: each site's layout, precision and units."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.activations.harvest.caps import capped_counts
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.loading import native_resolution
from sae_pipeline.models.positions import Layout, row_counts
from sae_pipeline.models.precision import choose_precision
from sae_pipeline.models.provenance import Provenance
from sae_pipeline.runtime import Runtime
from sae_pipeline.store import units
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.store import Store
from sae_pipeline.store.units import Table

_TEXT_FACTS = ("context", "prefix", "suffix", "special_ids", "pad_id", "vocabulary", "vocabulary_size", "tokenizer")
_NOT_PER_ROW = {"sites", "max_rows", "max_val_rows", "keep_shards", "precision", "resolution"}


@dataclass
class SitePlan:
    provenance: Provenance
    producer: str
    numbers: np.ndarray
    """Of its units in the dataset's table."""
    wanted: Table


def model_spec(
    config: HarvestedSet, root: Path, store: Store, name: str, identity: str, dataset: DatasetUnits
) -> ModelSpec:
    text = {key: dataset.artifact.details[key] for key in _TEXT_FACTS} if dataset.modality.has_tokens else {}
    if text:
        text["tokenizer_identity"] = dataset.artifact.manifest.inputs["tokenizer"]
    spec = ModelSpec(config, identity, root, f"activations.{name}", dataset.kind, text)
    if not dataset.modality.has_pictures:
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
    batcher: InputBatcher,
    store: Store,
    stage: str,
    load: Callable[[str], ModelAdapter],
    runtime: Runtime,
    known: dict[str, Table],
) -> dict[str, SitePlan]:
    """Loads the model only for sites that the store has not seen. `known` has earlier tables by producer."""
    spec, config, dataset = batcher.spec, batcher.spec.config, batcher.dataset
    policy = {key: value for key, value in config.settings().items() if key not in _NOT_PER_ROW}
    items_producer = dataset.artifact.manifest.parts[str(spec.resolution or "items")]
    bases = {
        name: fingerprint(stage, spec.identity, items_producer, policy, site.settings())
        for name, site in config.sites.items()
    }
    precisions = _precisions(batcher, store, bases, load, runtime)

    @functools.cache
    def probe(precision: str) -> dict[str, dict[str, Any]]:
        adapter, items = load(precision), batcher.first(spec.modality.probe_items)
        signals = capture(adapter, config.sites, items).items()
        return {name: dataclasses.asdict(Layout.of(adapter, name, signal, items)) for name, signal in signals}

    plans = {}
    for name, site in config.sites.items():
        precision = precisions[name]
        layout = Layout(**store.pin(["layout", bases[name]], lambda: probe(precision)[name]))  # noqa: B023
        producer = fingerprint(bases[name], precision)
        counts = _counts(batcher, layout, known.get(producer))
        numbers = np.flatnonzero(counts)
        wanted = dataset.table[numbers]
        wanted["count"] = counts[numbers]
        if not (wanted["split"] == units.TRAIN).any():
            raise DataError(f"{spec.where}.sites.{name}: the token policy leaves no rows. Add text, or set `keep`.")
        provenance = Provenance(
            set=spec.where.removeprefix("activations."),
            model=config.model,
            weights=config.weights,
            identity=spec.identity,
            precision=precision,
            site=site,
            policy=policy,
            layout=layout,
            dataset=config.dataset,
            items=items_producer,
            kind=spec.kind,
            text=spec.text,
            resolution=spec.resolution,
            resize=dataset.artifact.manifest.config.get("resize"),
        )
        plans[name] = SitePlan(provenance, producer, numbers, wanted)
    return plans


def _precisions(
    batcher: InputBatcher, store: Store, bases: dict[str, str], load: Callable[[str], ModelAdapter], runtime: Runtime
) -> dict[str, str]:
    """A site keeps the precision that it was first given, so that adding another site changes none of its rows."""
    config = batcher.spec.config
    if config.precision != "auto":
        return dict.fromkeys(bases, config.precision)
    pinned = {name: store.pinned(["precision", base]) for name, base in bases.items()}

    @functools.cache
    def choose() -> str:
        if "float32" in pinned.values():
            return "float32"
        new = {name: config.sites[name] for name in bases if pinned[name] is None}
        return choose_precision(load, new, batcher.first(batcher.spec.modality.precision_items), runtime.log)

    return {name: store.pin(["precision", base], choose) for name, base in bases.items()}


def _counts(batcher: InputBatcher, layout: Layout, earlier: Table | None) -> np.ndarray:
    spec, table = batcher.spec, batcher.dataset.table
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
            counts[unit] = row_counts(spec, layout, Items.of(spec, *batcher.load([unit]))).sum()
        return int(counts[unit])

    share = batcher.dataset.artifact.details["val_share"]
    return capped_counts(table, rows_in, spec.config.max_rows, spec.config.max_val_rows, share)
