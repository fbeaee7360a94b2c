"""Building `shards/<set>` from a model."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from sae_pipeline.activations.details import SetDetails, SiteDetails, SiteSize
from sae_pipeline.activations.harvest.plan import SitePlan, model_spec, plan_sites, shortfall
from sae_pipeline.activations.harvest.run import MissingRows, harvest_units
from sae_pipeline.activations.storage.formats import NpyFormat, TarFormat
from sae_pipeline.activations.storage.memmaps import finish_memmap
from sae_pipeline.activations.storage.rows import RangeError, Rows
from sae_pipeline.activations.storage.set_counts import describe_set
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.datasets.whole_documents import units_for
from sae_pipeline.engine.progress import Progress, format_bytes
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.origins import write_origins
from sae_pipeline.engine.store.segments import Collection, load_table
from sae_pipeline.errors import StoreError
from sae_pipeline.kernels.first_use import compiling_meanwhile
from sae_pipeline.models.adapter import ModelAdapter, ModelSpec
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.loading import load_adapter


class _Models:
    """Leases devices and loads the model on first use, and holds one precision at a time."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, stack: ExitStack) -> None:
        self._spec = spec
        self._runtime = runtime
        self._stack = stack
        self._loaded: dict[int, tuple[str, ModelAdapter]] = {}
        stack.callback(self._loaded.clear)

    @functools.cached_property
    def devices(self) -> list[str]:
        config = self._spec.config
        return self._stack.enter_context(self._runtime.lease(config.leased_devices))

    def load(self, precision: str, slot: int = 0) -> ModelAdapter:
        if slot not in self._loaded or self._loaded[slot][0] != precision:
            self._loaded.pop(slot, None)
            device = self.devices[slot]
            self._runtime.log.info(f"Loading {self._spec.config.model} in {precision} on {device}")
            self._loaded[slot] = (
                precision,
                load_adapter(replace(self._spec, leased=tuple(self.devices)), device, precision),
            )
        return self._loaded[slot][1]


def harvest(
    draft: Draft,
    config: HarvestedSet,
    root: Path,
    dataset: Artifact,
    runtime: Runtime,
    memmap_draft: Callable[[str], Draft],
    check_fit: Callable[[dict[str, SiteSize], str], None],
) -> None:
    """With `keep_shards: false` each site's rows go straight into its `memmap_draft`.

    `check_fit` gets the sites and the device before any row is computed, to refuse what could not be trained.
    """
    items = units_for(config, dataset)
    spec = model_spec(config, root, draft.store, draft.key.split("/")[1], draft.manifest.inputs["model"], items)
    batcher = InputBatcher(spec, items)
    outgrown = set[str]()
    with ExitStack() as stack:
        models = _Models(spec, runtime, stack)
        while True:
            try:
                return _harvest(draft, batcher, models, outgrown, runtime, memmap_draft, check_fit)
            except RangeError as error:
                site = error.where_from.rpartition(".")[2]
                if config.dtype != "auto" or site in outgrown:
                    raise
                runtime.log.warning(f"{error.where_from} passes the range of float16, so it is stored in a wider type")
                outgrown.add(site)


def _harvest(
    draft: Draft,
    batcher: InputBatcher,
    models: _Models,
    outgrown: set[str],
    runtime: Runtime,
    memmap_draft: Callable[[str], Draft],
    check_fit: Callable[[dict[str, SiteSize], str], None],
) -> None:
    manifest = draft.manifest
    spec = batcher.spec
    config = batcher.spec.config
    stage = manifest.inputs["stage"]
    earlier = _earlier_tables(draft)
    with ExitStack() as stack:
        plans = plan_sites(
            batcher, draft.store, stage, models.load, lambda: models.devices[0], runtime, earlier, outgrown
        )
        collections: dict[str, Collection[Rows]] = {}
        memmaps: dict[str, Draft] = {}
        for name, plan in sorted(plans.items()):
            origins = batcher.dataset.origins
            if config.keep_shards:
                folder = draft.folder / name
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=draft.folder)))
            placed = write_origins(folder, origins.table[plan.numbers], origins.places)
            if origins.records:
                placed = fingerprint(placed, origins.records.only(plan.numbers).write(folder))
            manifest.parts[name] = fingerprint(plan.producer, units.content_digest(plan.wanted), placed, config.dataset)
            if plan.stream:
                manifest.parts[name] = fingerprint(manifest.parts[name], plan.stream.record())
            if config.keep_shards:
                collections[name] = Collection(draft, name, plan.producer, TarFormat())
                continue
            memmap = memmaps[name] = memmap_draft(name)
            shutil.copytree(folder, memmap.folder, dirs_exist_ok=True)
            collections[name] = Collection(memmap, "", plan.producer, NpyFormat())

        missing = {name: _missing_rows(batcher, plans[name], collection) for name, collection in collections.items()}
        _check_disk(draft, spec, missing)
        computed = {name: int(lack.rows.sum()) for name, lack in missing.items()}
        if any(computed.values()):
            check_fit({name: plan.size() for name, plan in plans.items()}, models.devices[0])
            stack.enter_context(compiling_meanwhile(models.devices[0]))
        part = slice(None) if draft.part is None else slice(draft.part, None, config.cluster.nodes)
        progress = Progress(runtime.log, f"Harvesting {draft.key}", sum(computed.values()) // (part.step or 1), "rows")
        for precision in sorted({plans[name].provenance.precision for name in missing if computed[name]}):
            own = {
                name: lack
                for name, lack in missing.items()
                if lack.planned.any() and lack.plan.provenance.precision == precision
            }
            slots = range(1 if config.device_map else len(models.devices))
            loaders = [functools.partial(models.load, precision, slot) for slot in slots]
            harvest_units(batcher, own, list(loaders), models.devices[0], part, progress, runtime.log)
        if draft.part is not None:
            return

        manifest.warnings += shortfall(batcher, plans)
        sites = {}
        for name, plan in plans.items():
            table = collections[name].assemble(plan.wanted)
            sites[name] = SiteDetails(
                producer=plan.producer,
                width=plan.provenance.layout.width,
                dtype=plan.dtype,
                counts=units.split_counts(table),
                source=plan.provenance.record(),
                stream=plan.stream.record() if plan.stream else None,
            )
            if name in memmaps:
                finish_memmap(memmaps[name], table, sites[name], computed[name])
    describe_set(manifest, SetDetails(sites=sites), computed)


def _earlier_tables(draft: Draft) -> dict[str, units.Table | None]:
    """By the producer of each site that the last version had. With `keep_shards: false` that has no tables."""
    tables: dict[str, units.Table | None] = {}
    for name, facts in SetDetails.of(draft.previous).sites.items() if draft.previous else ():
        previous = draft.reusable(f"{name}/units.npy")
        tables[facts.producer] = load_table(previous, name) if previous else None
    return tables


def _missing_rows(batcher: InputBatcher, plan: SitePlan, collection: Collection[Rows]) -> MissingRows:
    rows = np.zeros(len(batcher.dataset.table), np.int64)
    rows[plan.numbers] = plan.wanted["count"] * collection.lacks(plan.wanted)
    planned = np.zeros_like(rows)
    planned[plan.numbers] = plan.wanted["count"] * collection.unpublished(plan.wanted)
    return MissingRows(plan, rows, np.maximum(planned, rows), collection.sink)


def _check_disk(draft: Draft, spec: ModelSpec, missing: dict[str, MissingRows]) -> None:
    size = sum(int(lack.rows.sum()) * (lack.plan.row_bytes + 12) for lack in missing.values())
    size *= 2 if spec.config.keep_shards else 1
    free = shutil.disk_usage(draft.folder).free
    if size > free:
        halve = ", set `keep_shards: false`" if spec.config.keep_shards else ""
        fix = (
            "Set `cache: false`. Or lower `max_rows`" if spec.config.cache else "Lower `sample_rows` or `max_val_rows`"
        )
        raise StoreError(
            f"{spec.where} needs {format_bytes(size)} more, and the disk of {draft.store.root} has "
            f"{format_bytes(free)} free. {fix}{halve}, or free some space with `sae-pipeline gc`."
        )
