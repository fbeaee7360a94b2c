"""Running units through the model and writing their rows, on one device or several."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from sae_pipeline.activations.feed import Feed
from sae_pipeline.activations.harvest_plan import SitePlan
from sae_pipeline.activations.rows import Rows, to_storage
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.positions import select_rows
from sae_pipeline.models.subject import Subject
from sae_pipeline.runtime import Progress
from sae_pipeline.store import units
from sae_pipeline.store.segments import SegmentSink

_BATCHES_PER_GROUP = 8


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

    def work(load: Callable[[], Subject]) -> None:
        subject = load()
        sinks = {name: need.sink.another() for name, need in needs.items()}
        while not stop.is_set():
            with turn:
                group = next(groups, None)
            if group is None:
                for sink in sinks.values():
                    sink.flush()
                return
            _harvest_group(feed, subject, needs, group, sinks)
            with turn:
                progress.advance(sum(int(need.rows[group].sum()) for need in needs.values()))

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


def _harvest_group(
    feed: Feed, subject: Subject, needs: dict[str, Need], group: list[int], sinks: dict[str, SegmentSink[Rows]]
) -> None:
    needs = {name: need for name, need in needs.items() if need.rows[group].any()}
    sites = {name: need.plan.site for name, need in needs.items()}
    items, seeds = feed.load(group)
    by_item: dict[str, dict[int, Rows]] = {name: {} for name in needs}
    for places, batch in feed.batches(subject, items, seeds):
        for name, signal in capture(subject, sites, batch).items():
            rows, where = select_rows(subject, needs[name].plan.layout, signal, batch)
            values = to_storage(rows, feed.spec.config.dtype, f"{feed.spec.where}.sites.{name}")
            bounds = np.searchsorted(where[:, 0].numpy(), np.arange(len(places) + 1))
            for place, start, end in zip(places, bounds, bounds[1:], strict=False):
                by_item[name][place] = Rows(values[start:end], where[start:end].numpy())
    entries = feed.dataset.table[group]
    for unit, entry, first in zip(group, entries, units.starts(entries["count"]), strict=False):
        for name, need in needs.items():
            if count := need.rows[unit]:
                own = [by_item[name][first + item] for item in range(entry["count"])]
                for item, part in enumerate(own):
                    part.where[:, 0] = item
                joined = Rows(*(np.concatenate(arrays)[:count] for arrays in zip(*own, strict=True)))
                sinks[name].add(entry["id"], int(entry["split"]), joined)
