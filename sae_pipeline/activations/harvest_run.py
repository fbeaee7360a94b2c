"""Running units through the model and writing their rows, on one device or several."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from sae_pipeline.activations.feed import Feed
from sae_pipeline.activations.harvest_plan import SitePlan
from sae_pipeline.activations.rows import Rows, to_storage
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.positions import row_counts, select_rows
from sae_pipeline.models.subject import Items, Subject
from sae_pipeline.runtime import Progress
from sae_pipeline.store import units
from sae_pipeline.store.segments import SegmentSink

_BATCHES_PER_GROUP = 8
_Computed = dict[tuple[str, int], list[Rows]]
"""The rows of each item, by site and unit."""


@dataclass
class Need:
    plan: SitePlan
    rows: np.ndarray
    """The rows to compute from each of the dataset's units: 0 for most."""
    sink: SegmentSink[Rows]


def harvest_units(
    feed: Feed, needs: dict[str, Need], loaders: list[Callable[[], Subject]], device: str, progress: Progress
) -> None:
    """One thread per loader takes groups of units in turn, and writes segments of its own."""
    groups = _groups(feed, np.flatnonzero(sum(need.rows for need in needs.values())), device)
    turn, stop = threading.Lock(), threading.Event()

    def write(computed: _Computed, sinks: dict[str, SegmentSink[Rows]]) -> None:
        for (name, unit), parts in computed.items():
            entry, rows = feed.dataset.table[unit], _joined(parts, needs[name].rows[unit])
            sinks[name].add(entry["id"], int(entry["split"]), rows)
            with turn:
                progress.advance(len(rows.values))

    def work(load: Callable[[], Subject]) -> None:
        subject = load()
        sinks = {name: need.sink.another() for name, need in needs.items()}
        with ThreadPoolExecutor(1) as writer:  # the model runs on while the last group goes to the disk
            writing = writer.submit(write, {}, sinks)
            while not stop.is_set():
                with turn:
                    group = next(groups, None)
                computed = {} if group is None else _compute(feed, subject, needs, group)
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


def _groups(feed: Feed, numbers: np.ndarray, device: str) -> Iterator[list[int]]:
    size = feed.batch_size(device) * (_BATCHES_PER_GROUP if feed.spec.kind == "text" else 1)
    group_of = units.starts(feed.dataset.table["count"][numbers])[:-1] // size
    return (group.tolist() for group in np.split(numbers, np.flatnonzero(np.diff(group_of)) + 1))


def _wanted_items(feed: Feed, needs: dict[str, Need], unit: int) -> tuple[list[Any], list[int]]:
    """With their seeds. Those past the last row that `max_rows` allows are left out."""
    items, seeds = feed.load([unit])
    wanted = 1
    for need in needs.values() if len(items) > 1 else ():
        layout = need.plan.layout
        counts = row_counts(
            feed.spec, layout, Items(None, seeds) if layout.positions else Items.of(feed.spec, items, seeds)
        )
        wanted = max(wanted, int(np.searchsorted(counts.cumsum(0).numpy(), need.rows[unit])) + 1)
    return items[:wanted], seeds[:wanted]


def _compute(feed: Feed, subject: Subject, needs: dict[str, Need], group: list[int]) -> _Computed:
    needs = {name: need for name, need in needs.items() if need.rows[group].any()}
    sites = {name: need.plan.site for name, need in needs.items()}
    by_unit = [_wanted_items(feed, needs, unit) for unit in group]
    items, seeds = ([each for part in parts for each in part] for parts in zip(*by_unit, strict=True))
    by_item: dict[str, dict[int, Rows]] = {name: {} for name in needs}
    for places, batch in feed.batches(subject, items, seeds):
        for name, signal in capture(subject, sites, batch).items():
            rows, where = select_rows(subject, needs[name].plan.layout, signal, batch)
            values = to_storage(rows, feed.spec.config.dtype, f"{feed.spec.where}.sites.{name}")
            bounds = np.searchsorted(where[:, 0].numpy(), np.arange(len(places) + 1))
            for place, start, end in zip(places, bounds, bounds[1:], strict=False):
                by_item[name][place] = Rows(values[start:end], where[start:end].numpy())
    firsts = units.starts(np.array([len(own) for own, _ in by_unit]))
    return {
        (name, unit): [by_item[name][place] for place in range(first, end)]
        for unit, first, end in zip(group, firsts, firsts[1:], strict=False)
        for name, need in needs.items()
        if need.rows[unit]
    }


def _joined(parts: list[Rows], count: int) -> Rows:
    for item, part in enumerate(parts):
        part.where[:, 0] = item
    return Rows(*(np.concatenate(arrays)[:count] for arrays in zip(*parts, strict=True)))
