"""Running units through the model and writing their rows, on one device or several."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import chain, islice
from logging import Logger

import numpy as np

from sae_pipeline.activations.harvest.buffers import RowBuffers
from sae_pipeline.activations.harvest.collect import Counts, Loaded, collect, rows_by_layout
from sae_pipeline.activations.harvest.collected import ToStore
from sae_pipeline.activations.harvest.plan import SitePlan
from sae_pipeline.activations.storage.rows import Rows
from sae_pipeline.engine.hardware import on_device
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.segments import SegmentSink
from sae_pipeline.models.adapter import ModelAdapter
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.provenance import Provenance

_Computed = dict[tuple[str, int], Rows]
"""By site and unit."""


@dataclass
class MissingRows:
    plan: SitePlan
    rows: np.ndarray
    """The rows to compute from each of the dataset's units: 0 for most."""
    planned: np.ndarray
    """Like `rows`, with those that an interrupted build has finished.

    A row's last bits depend on its batch. So batches are made from these, and a resumed build gets the same ones.
    """
    sink: SegmentSink[Rows]


def harvest_units(
    batcher: InputBatcher,
    missing: dict[str, MissingRows],
    loaders: list[Callable[[], ModelAdapter]],
    device: str,
    part: slice,
    progress: Progress,
    log: Logger,
) -> None:
    """One thread per loader takes groups of units in turn, and writes segments of its own.

    `part` picks this machine's groups. They are the groups that one machine would run, and so give the same rows.
    """
    planned = _groups(batcher, np.flatnonzero(sum(lack.planned for lack in missing.values())), device)
    own = islice(planned, part.start, None, part.step)
    unfinished = (group for group in own if any(lack.rows[group].any() for lack in missing.values()))
    first = next(unfinished, None)
    if first is None:
        return None
    groups = chain([first], unfinished)
    turn = threading.Lock()
    stop = threading.Event()

    def write(computed: _Computed, sinks: dict[str, SegmentSink[Rows]]) -> None:
        for (name, unit), rows in computed.items():
            entry = batcher.dataset.table[unit]
            sinks[name].add(entry["id"], int(entry["split"]), rows)
            with turn:
                progress.advance(len(rows.values))

    def work(load: Callable[[], ModelAdapter]) -> None:
        adapter = load()
        buffers = RowBuffers()
        sinks = {name: lack.sink.another() for name, lack in missing.items()}
        # The model runs on while the last group goes to the disk.
        with on_device(adapter.device), ThreadPoolExecutor(1) as writer:
            writing = writer.submit(write, {}, sinks)
            while not stop.is_set():
                with turn:
                    group = next(groups, None)
                computed = {} if group is None else _compute(batcher, adapter, missing, group, buffers, log)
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
    group_of = units.starts(batcher.dataset.table["count"][numbers])[:-1] // batcher.group_size(device)
    return (group.tolist() for group in np.split(numbers, np.flatnonzero(np.diff(group_of)) + 1))


def _wanted_items(
    batcher: InputBatcher, missing: dict[str, MissingRows], sites: dict[str, Provenance], group: list[int]
) -> tuple[Loaded, Counts, np.ndarray]:
    """With their rows, and where each unit's start. Those past the last row that `max_rows` allows are left out."""
    items, seeds = batcher.load(group)
    firsts = units.starts(batcher.dataset.table["count"][group])
    counts = rows_by_layout(batcher.spec, sites, (items, seeds))
    wanted = np.ones(len(group), np.int64)
    for name, lack in missing.items():
        own = units.starts(counts[sites[name].layout])
        wanted = np.maximum(wanted, np.searchsorted(own, own[firsts[:-1]] + lack.planned[group]) - firsts[:-1])
    kept = [at for first, count in zip(firsts, wanted, strict=False) for at in range(first, first + count)]
    loaded = [items[at] for at in kept], [seeds[at] for at in kept]
    return loaded, {layout: own[kept] for layout, own in counts.items()}, units.starts(wanted)


def _compute(
    batcher: InputBatcher,
    adapter: ModelAdapter,
    missing: dict[str, MissingRows],
    group: list[int],
    buffers: RowBuffers,
    log: Logger,
) -> _Computed:
    missing = {name: lack for name, lack in missing.items() if lack.planned[group].any()}
    sites = {name: lack.plan.provenance for name, lack in missing.items()}
    loaded, counts, firsts = _wanted_items(batcher, missing, sites, group)
    computed = {}
    where = batcher.spec.where
    collected = {
        name: ToStore(counts[each.layout], each.layout.width, each.policy["dtype"], buffers, f"{where}.sites.{name}")
        for name, each in sites.items()
    }
    collect(batcher, adapter, sites, loaded, collected, log)
    for name, found in collected.items():
        found.settle()
        found.where[:, 0] -= np.repeat(firsts[:-1], np.diff(found.starts[firsts])).astype(np.int32)
        for unit, start in zip(group, found.starts[firsts], strict=False):
            count = missing[name].rows[unit]
            if count:
                computed[name, unit] = Rows(found.values[start : start + count], found.where[start : start + count])
    return computed
