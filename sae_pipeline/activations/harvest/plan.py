"""Deciding what a harvest must hold: each site's layout, precision and units."""

import dataclasses
import functools
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.activations.details import RowFormat, SiteSize, item_size
from sae_pipeline.activations.harvest.collect import item_rows
from sae_pipeline.activations.harvest.streaming import Rounds, pool_of
from sae_pipeline.activations.storage.stream import Stream
from sae_pipeline.activations.storage.types import choose_storage_type
from sae_pipeline.config.activations import STREAM_ROWS, HarvestedSet
from sae_pipeline.datasets.caps import ORDER_FILE, capped_counts
from sae_pipeline.datasets.details import DatasetDetails, TokenCount, TokenFormat
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.store import Store
from sae_pipeline.engine.store.units import Table
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.embedding import read_embedding
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.loading import fits_in_float32, native_resolution, with_model_needs
from sae_pipeline.models.positions import Layout, row_counts
from sae_pipeline.models.precision import SampledRows, choose_precision, sample_rows
from sae_pipeline.models.provenance import Provenance

_NOT_PER_ROW = {"sites", "max_rows", "max_val_rows", "keep_shards", "precision", "resolution"}
_NOT_PER_ROW |= {"cache", "sample_rows", "round_rows"}
_ITEMS_AT_ONCE = 1024
_PAST_FLOAT16 = 1e5


@dataclass
class SitePlan:
    provenance: Provenance
    producer: str
    numbers: np.ndarray
    """Of its units in the dataset's table."""
    wanted: Table
    stream: Stream | None
    """Where `wanted` has only a sample of the training rows."""

    @property
    def dtype(self) -> str:
        return str(self.provenance.policy["dtype"])

    @property
    def row_bytes(self) -> int:
        return self.provenance.layout.width * item_size(self.dtype)

    def size(self) -> SiteSize:
        stream = self.stream.record() if self.stream else None
        return RowFormat(width=self.provenance.layout.width, dtype=self.dtype, stream=stream).size()


def model_spec(
    config: HarvestedSet, root: Path, store: Store, name: str, identity: str, dataset: DatasetUnits
) -> ModelSpec:
    text = dataset.modality.text_facts(dataset.artifact)
    spec = with_model_needs(ModelSpec(config, identity, root, f"activations.{name}", dataset.kind, text))
    if not dataset.modality.has_pictures:
        return _with_embedding(spec)
    listed = dataset.artifact.manifest.config["resolutions"]
    if config.resolution and config.resolution not in listed:
        raise ConfigError(
            f"{spec.where}.resolution: datasets.{config.dataset} has {listed}, not {config.resolution}. "
            "Add it to `resolutions`."
        )
    size = config.resolution or store.pinned(["resolution", identity])
    if size is None:
        is_sure = not (config.is_pretrained and spec.pretrained.is_cut_off())
        native = native_resolution(spec)
        size = store.pin(["resolution", identity], lambda: native) if is_sure else native
    return dataclasses.replace(spec, resolution=size if size in listed else listed[0])


def _with_embedding(spec: ModelSpec) -> ModelSpec:
    """A sentence embedder pools in its own way, which the record of the rows then carries."""
    config = spec.config
    may_embed = spec.takes_documents and config.positions == "pooled" and config.is_pretrained
    embedding = read_embedding(spec.pretrained, config.prompt) if may_embed else None
    if embedding is None and config.prompt:
        raise ConfigError(f"{spec.where}.prompt: {config.model} is no sentence-transformers model. Remove the prompt.")
    if embedding is None:
        return spec
    if 2 * len(embedding.head) > embedding.window:
        raise ConfigError(f"{spec.where}.prompt: it fills over half of the model's {embedding.window} tokens. Cut it.")
    return dataclasses.replace(spec, text=spec.text | {"embedding": dataclasses.asdict(embedding)})


def plan_sites(
    batcher: InputBatcher,
    store: Store,
    stage: str,
    load: Callable[[str], ModelAdapter],
    device: Callable[[], str],
    runtime: Runtime,
    known: dict[str, Table | None],
    outgrown: Container[str] = (),
) -> dict[str, SitePlan]:
    """Loads the model only for sites that the store has not seen.

    `known` has earlier tables by producer, and `outgrown` the sites whose rows have passed the range of float16.
    """
    spec = batcher.spec
    config = batcher.spec.config
    dataset = batcher.dataset
    policy = {key: value for key, value in config.settings().items() if key not in _NOT_PER_ROW}
    items_producer = dataset.artifact.manifest.parts[str(spec.resolution or "items")]
    needs: list[Any] = [spec.text["pad_to"]] if "pad_to" in spec.text else []
    needs += [spec.text["embedding"]] if spec.embedding else []
    needs += [spec.pixel_map] if spec.pixel_map else []

    def base_of(name: str, dtype: str) -> str:
        """All but the model's precision that decides a site's rows."""
        own = policy | {"dtype": dtype}
        return fingerprint(stage, spec.identity, items_producer, own, config.sites[name].settings(), *needs)

    # What is pinned for a site goes by this name, whichever type it then gets.
    bases = {name: base_of(name, config.dtype.replace("auto", "float16")) for name in config.sites}
    precisions = _precisions(batcher, store, bases, load, device, runtime)

    @functools.cache
    def probe(precision: str) -> dict[str, dict[str, Any]]:
        adapter = load(precision)
        items = batcher.first(spec.modality.probe_items)
        signals = capture(adapter, config.sites, items).items()
        return {name: dataclasses.asdict(Layout.of(adapter, name, signal, items)) for name, signal in signals}

    @functools.cache
    def samples(precision: str) -> dict[str, SampledRows]:
        return sample_rows(load(precision), config.sites, batcher.first(spec.modality.precision_items))

    def dtype_of(name: str) -> str:
        if config.dtype != "auto":
            return config.dtype

        def choose() -> str:
            has_float16 = fingerprint(bases[name], precisions[name]) in known
            return choose_storage_type(*samples(precisions[name])[name], "float16" if has_float16 else None)

        chosen = store.pin(["dtype", bases[name]], choose)
        if name in outgrown:
            rows = samples(precisions[name])[name].rows
            store.pin(["wider dtype", bases[name]], lambda: choose_storage_type(rows, _PAST_FLOAT16))
        return str(store.pinned(["wider dtype", bases[name]]) or chosen)

    @functools.cache
    def counts_of(layout: Layout, earlier: str | None) -> np.ndarray:
        return _counts(batcher, layout, known.get(earlier or ""))

    @functools.cache
    def stream_of(layout: Layout, precision: str) -> Stream:
        held_out = int(counts_of(layout, None)[dataset.table["split"] == units.VAL].sum())
        weights = store.pin(["parameters", spec.identity], lambda: load(precision).parameter_count())
        most_rows = config.max_rows and config.max_rows - held_out
        return Rounds(batcher, _tokens_needed(batcher)).plan(
            layout, most_rows, 0 if config.device_map else weights * item_size(precision)
        )

    plans = {}
    for name, site in config.sites.items():
        precision = precisions[name]
        layout = Layout(**store.pin(["layout", bases[name]], lambda: probe(precision)[name]))  # noqa: B023
        dtype = dtype_of(name)
        producer = fingerprint(base_of(name, dtype), precision)
        outline = dataclasses.replace(layout, width=0)  # sites that differ only in width share their counts
        counts = counts_of(outline, producer if known.get(producer) is not None and config.cache else None)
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
            policy=policy | {"dtype": dtype},
            layout=layout,
            dataset=config.dataset,
            items=items_producer,
            kind=spec.kind,
            text=spec.text,
            resolution=spec.resolution,
            resize=dataset.artifact.manifest.config.get("resize"),
            pixel_map=spec.pixel_map,
        )
        plans[name] = SitePlan(
            provenance, producer, numbers, wanted, None if config.cache else stream_of(outline, precision)
        )
    return plans


def _precisions(
    batcher: InputBatcher,
    store: Store,
    bases: dict[str, str],
    load: Callable[[str], ModelAdapter],
    device: Callable[[], str],
    runtime: Runtime,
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
        items = batcher.first(batcher.spec.modality.precision_items)
        return choose_precision(load, new, items, runtime.log, has_room=fits_in_float32(batcher.spec, device()))

    return {name: store.pin(["precision", base], choose) for name, base in bases.items()}


def _counts(batcher: InputBatcher, layout: Layout, earlier: Table | None) -> np.ndarray:
    spec = batcher.spec
    table = batcher.dataset.table
    counts = np.full(len(table), -1)
    if layout.positions:
        counts = table["count"] * row_counts(spec, layout, Items(None, [0]))[0]
    elif earlier is not None:
        whole = earlier[earlier["split"] == units.TRAIN][:-1]  # the others may have been cut short
        place = units.find(table["id"], whole["id"])
        counts[place[place >= 0]] = whole["count"][place >= 0]

    def rows_in(unit: int) -> int:
        if counts[unit] < 0:  # with those that will be asked for next, since one call is far quicker than many
            ahead = inside[np.searchsorted(inside, unit) :][:_ITEMS_AT_ONCE]
            ahead = ahead[(table["split"][ahead] == table["split"][unit]) & (counts[ahead] < 0)]
            firsts = units.starts(table["count"][ahead])[:-1]
            ahead = ahead[firsts < _ITEMS_AT_ONCE]
            firsts = firsts[firsts < _ITEMS_AT_ONCE]
            rows = item_rows(spec, layout, *batcher.load(ahead.tolist()))
            counts[ahead] = np.add.reduceat(rows, firsts)
        return int(counts[unit])

    config = spec.config
    dataset = DatasetDetails.of(batcher.dataset.artifact)
    share = dataset.val_share
    inside = pool_of(batcher.dataset, _tokens_needed(batcher))
    rows_per_item = 1 if config.positions in ("class", "pooled") else layout.positions or spec.text["context"] - 1
    rows_per_item = min(rows_per_item, config.sample_positions or rows_per_item) * layout.timesteps
    if len(inside) < len(table) and dataset.split_by_file:
        share = float(table["split"][inside].mean())
    taken = np.zeros(len(table), np.int64)
    sample = None if config.cache else config.sample_rows or STREAM_ROWS
    taken[inside] = capped_counts(
        table[inside],
        lambda unit: rows_in(inside[unit]),
        config.max_rows,
        config.max_val_rows,
        share,
        rows_per_item,
        sample,
    )
    return taken


def _tokens_needed(batcher: InputBatcher) -> int | None:
    manifest = batcher.dataset.artifact.manifest
    if ORDER_FILE not in manifest.files:
        return None
    return batcher.spec.config.tokens_needed(TokenFormat.of(manifest).context)


def shortfall(batcher: InputBatcher, plans: dict[str, SitePlan]) -> list[str]:
    """Warnings for sites that got fewer rows than `max_rows` from a corpus that has more."""
    config = batcher.spec.config
    needed = _tokens_needed(batcher)
    if not needed or not config.max_rows:
        return []
    tokens = TokenCount.of(batcher.dataset.artifact).tokens
    if tokens < needed and not DatasetDetails.of(batcher.dataset.artifact).is_partial:
        return []
    cause = f"few of the {needed:,} tokens that were read become rows. Set datasets.{config.dataset}.max_tokens"
    cause = cause if tokens >= needed else "the dataset was read for a lower cap. Materialize '*'"
    return [
        f"{name} has {rows:,} rows, fewer than `max_rows`: {cause}."
        for name, plan in plans.items()
        if (rows := _rows_in_all(plan)) < config.max_rows
    ]


def _rows_in_all(plan: SitePlan) -> int:
    counts = units.split_counts(plan.wanted)
    return counts["val"] + (plan.stream.rows if plan.stream else counts["train"])
