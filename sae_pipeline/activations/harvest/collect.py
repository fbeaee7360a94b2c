"""The rows of many items at several sites, in the items' order, from batches that are sorted by length."""

from collections.abc import Callable, Mapping
from logging import Logger
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.storage.rows import STORED_AS, as_stored, check_range, to_tensor
from sae_pipeline.hardware import HostCopy
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.positions import Layout, row_counts, select_rows
from sae_pipeline.models.provenance import Provenance
from sae_pipeline.store import units

Loaded = tuple[list[Any], list[int]]
"""Items, and the seed of each."""
Counts = dict[Layout, NDArray[np.int64]]
"""The rows of each item."""


def item_rows(spec: ModelSpec, layout: Layout, items: list[Any], seeds: list[int]) -> NDArray[np.int64]:
    """How many each item gives."""
    if layout.positions:
        return np.full(len(seeds), int(row_counts(spec, layout, Items(None, [0]))))
    return row_counts(spec, layout, Items.of(spec, items, seeds)).numpy()


def rows_by_layout(spec: ModelSpec, sites: Mapping[str, Provenance], loaded: Loaded) -> Counts:
    return {layout: item_rows(spec, layout, *loaded) for layout in {each.layout for each in sites.values()}}


class Collected:
    """One site's rows, in their stored type. A batch's rows leave a GPU while it computes the next."""

    def __init__(self, counts: NDArray[np.int64], width: int, dtype: str, device: str, checked_as: str | None) -> None:
        self.starts, self._dtype, self._checked_as = units.starts(counts), dtype, checked_as
        shape = int(self.starts[-1]), width
        if device == "cpu":  # NumPy asks for huge pages, which are far quicker to touch first
            self.values = to_tensor(np.zeros(shape, STORED_AS[dtype]))
        else:
            self.values = torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
        self.where = np.zeros((shape[0], 3), np.int32)
        self._on_the_way: tuple[NDArray[np.int64], HostCopy] | None = None

    def add(self, places: list[int], rows: Tensor, where: NDArray[np.int32]) -> None:
        """`places` are those of the batch's items among all."""
        if not len(rows):
            return
        in_batch, item = where[:, 0], np.array(places)[where[:, 0]]
        counts = np.bincount(in_batch, minlength=len(places))
        assert np.array_equal(counts, np.diff(self.starts)[places]), "a batch gave other rows than were planned"
        targets = self.starts[item] + np.arange(len(item)) - units.starts(counts)[in_batch]
        self.where[targets] = where
        self.where[targets, 0] = item
        cast, device = rows.to(self.values.dtype), self.values.device
        if device.type != "cpu":
            self.values.index_copy_(0, torch.from_numpy(targets).to(device, non_blocking=True), cast.to(device))
            return
        leaving = HostCopy(cast, *(rows.aminmax() if self._checked_as else ()))
        self.settle()
        self._on_the_way = targets, leaving
        if rows.is_cpu:
            self.settle()

    def settle(self) -> None:
        if self._on_the_way:
            targets, (rows, *extremes) = self._on_the_way[0], self._on_the_way[1].arrived()
            if self._checked_as:
                check_range(torch.stack(extremes), self._dtype, self._checked_as)
            as_stored(self.values)[targets], self._on_the_way = as_stored(rows), None


def collect(
    batcher: InputBatcher,
    adapter: ModelAdapter,
    sites: Mapping[str, Provenance],
    loaded: Loaded,
    counts: Counts,
    log: Logger,
    to_store: bool,
    is_mine: Callable[[int], bool] = lambda batch: True,
) -> dict[str, Collected]:
    """Rows `to_store` are checked and brought to the host, and others stay. Batches that are not mine stay zero."""
    spec, found = batcher.spec, {}
    for name, each in sites.items():
        device, checked_as = ("cpu", f"{spec.where}.sites.{name}") if to_store else (adapter.device, None)
        found[name] = Collected(counts[each.layout], each.layout.width, spec.config.dtype, device, checked_as)
    hooks = {name: each.site for name, each in sites.items()}
    for places, batch, signals in batcher.captured(adapter, hooks, *loaded, log, is_mine):
        for name, signal in signals.items():
            rows, where = select_rows(adapter, sites[name].layout, signal, batch)
            found[name].add(places, rows, where.numpy())
    for collected in found.values():
        collected.settle()
    return found
