"""Running units through the model and writing their rows, on one device or several."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from logging import Logger
from typing import Any

import numpy as np

from sae_pipeline.activations.harvest.plan import SitePlan
from sae_pipeline.activations.storage.rows import Rows, to_storage
from sae_pipeline.hardware import on_device
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.positions import row_counts, select_rows
from sae_pipeline.runtime import Progress
from sae_pipeline.store import units
from sae_pipeline.store.segments import SegmentSink

_Computed = dict[tuple[str, int], list[Rows]]
"""The rows of each item, by site and unit."""


@dataclass
class MissingRows:
    plan: SitePlan
    rows: np.ndarray
    """The rows to compute from each of the dataset's units: 0 for most."""
    sink: SegmentSink[Rows]


def harvest_units(
    batcher: InputBatcher,
    missing: dict[str, MissingRows],
    loaders: list[Callable[[], ModelAdapter]],
    device: str,
    progress: Progress,
    log: Logger,
) -> None:
    """One thread per loader takes groups of units in turn, and writes segments of its own."""
    groups = _groups(batcher, np.flatnonzero(sum(lack.rows for lack in missing.values())), device)
    turn, stop = threading.Lock(), threading.Event()

    def write(computed: _Computed, sinks: dict[str, SegmentSink[Rows]]) -> None:
        for (name, unit), parts in computed.items():
            entry, rows = batcher.dataset.table[unit], _joined(parts, missing[name].rows[unit])
            sinks[name].add(entry["id"], int(entry["split"]), rows)
            with turn:
                progress.advance(len(rows.values))

    def work(load: Callable[[], ModelAdapter]) -> None:
        adapter = load()
        sinks = {name: lack.sink.another() for name, lack in missing.items()}
        # The model runs on while the last group goes to the disk.
        with on_device(adapter.device), ThreadPoolExecutor(1) as writer:
            writing = writer.submit(write, {}, sinks)
            while not stop.is_set():
                with turn:
                    group = next(groups, None)
                computed = {} if group is None else _compute(batcher, adapter, missing, group, log)
                writing.result()
                if group is None:
                    for sink in sinks.values():
                        sink.flush()
                    return
                writing = writer.submit(write, computed, sinks)

    if len(loaders) == 1:
        return work(loaders[0])
    with ThreadPoolExecutor(len(loaders)) as pool:
        try:
            for finished in wait([pool.submit(work, load) for load in loaders], return_when=FIRST_EXCEPTION).done:
                finished.result()
        finally:
            stop.set()


def _groups(batcher: InputBatcher, numbers: np.ndarray, device: str) -> Iterator[list[int]]:
    size = batcher.batch_size(device) * batcher.spec.modality.batches_per_group
    group_of = units.starts(batcher.dataset.table["count"][numbers])[:-1] // size
    return (group.tolist() for group in np.split(numbers, np.flatnonzero(np.diff(group_of)) + 1))


def _wanted_items(batcher: InputBatcher, missing: dict[str, MissingRows], unit: int) -> tuple[list[Any], list[int]]:
    """With their seeds. Those past the last row that `max_rows` allows are left out."""
    items, seeds = batcher.load([unit])
    wanted = 1
    for lack in missing.values() if len(items) > 1 else ():
        layout = lack.plan.provenance.layout
        counts = row_counts(
            batcher.spec, layout, Items(None, seeds) if layout.positions else Items.of(batcher.spec, items, seeds)
        )
        wanted = max(wanted, int(np.searchsorted(counts.cumsum(0).numpy(), lack.rows[unit])) + 1)
    return items[:wanted], seeds[:wanted]


def _compute(
    batcher: InputBatcher, adapter: ModelAdapter, missing: dict[str, MissingRows], group: list[int], log: Logger
) -> _Computed:
    missing = {name: lack for name, lack in missing.items() if lack.rows[group].any()}
    sites = {name: lack.plan.provenance.site for name, lack in missing.items()}
    by_unit = [_wanted_items(batcher, missing, unit) for unit in group]
    items, seeds = ([each for part in parts for each in part] for parts in zip(*by_unit, strict=True))
    by_item: dict[str, dict[int, Rows]] = {name: {} for name in missing}
    for places, batch, signals in batcher.captured(adapter, sites, items, seeds, log):
        for name, signal in signals.items():
            rows, where = select_rows(adapter, missing[name].plan.provenance.layout, signal, batch)
            values = to_storage(rows, batcher.spec.config.dtype, f"{batcher.spec.where}.sites.{name}")
            bounds = np.searchsorted(where[:, 0].numpy(), np.arange(len(places) + 1))
            for place, start, end in zip(places, bounds, bounds[1:], strict=False):
                by_item[name][place] = Rows(values[start:end], where[start:end].numpy())
    firsts = units.starts(np.array([len(own) for own, _ in by_unit]))
    return {
        (name, unit): [by_item[name][place] for place in range(first, end)]
        for unit, first, end in zip(group, firsts, firsts[1:], strict=False)
        for name, lack in missing.items()
        if lack.rows[unit]
    }


def _joined(parts: list[Rows], count: int) -> Rows:
    for item, part in enumerate(parts):
        part.where[:, 0] = item
    return Rows(*(np.concatenate(arrays)[:count] for arrays in zip(*parts, strict=True)))
