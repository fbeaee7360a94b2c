"""The rows of many items at several sites, in the items' order, from batches that are sorted by length."""

from collections.abc import Callable, Mapping
from logging import Logger
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.activations.harvest.collected import Collected
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.long_texts import first_windows
from sae_pipeline.models.positions import KeptRows, Layout, row_counts
from sae_pipeline.models.provenance import Provenance

Loaded = tuple[list[Any], list[int]]
"""Items, and the seed of each."""
Counts = dict[Layout, NDArray[np.int64]]
"""The rows of each item."""


class Share(NamedTuple):
    """One device's share in computing some items. By default it is alone."""

    is_mine: Callable[[int], bool] = lambda batch: True
    agreed: Callable[[list[str]], list[str]] = lambda names: names
    """Joins the sites that each device names."""
    on_batch: Callable[[int], None] = lambda items: None
    """Gets the number of items of each batch that is done."""


ALL = Share()


def item_rows(spec: ModelSpec, layout: Layout, items: list[Any], seeds: list[int]) -> NDArray[np.int64]:
    """How many each item gives."""
    if layout.positions:
        return np.full(len(seeds), row_counts(spec, layout, Items(None, [0]))[0])
    return row_counts(spec, layout, Items.of(spec, first_windows(spec, items), seeds))


def rows_by_layout(spec: ModelSpec, sites: Mapping[str, Provenance], loaded: Loaded) -> Counts:
    return {layout: item_rows(spec, layout, *loaded) for layout in {each.layout for each in sites.values()}}


def collect(
    batcher: InputBatcher,
    adapter: ModelAdapter,
    sites: Mapping[str, Provenance],
    loaded: Loaded,
    into: Mapping[str, Collected],
    log: Logger,
    share: Share = ALL,
) -> NDArray[np.bool_]:
    """Returns which items were in batches of mine."""
    hooks = {name: each.site for name, each in sites.items()}
    is_done = np.zeros(len(loaded[1]), bool)
    for places, batch, signals in batcher.captured(adapter, hooks, *loaded, log, share.is_mine):
        kept = {layout: KeptRows(adapter, layout, batch) for layout in {each.layout for each in sites.values()}}
        for name, signal in signals.items():
            into[name].add(places, kept[sites[name].layout], signal)
        is_done[places] = True
        share.on_batch(len(places))
    return is_done
