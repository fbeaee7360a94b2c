"""A dataset's units as batches for a model."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from logging import Logger
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.config.activations import Site
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.engine.store.units import starts, whole_id
from sae_pipeline.errors import DeviceMemoryError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.hooks import capture


class InputBatcher:
    def __init__(self, spec: ModelSpec, dataset: DatasetUnits) -> None:
        self.spec = spec
        self.dataset = dataset
        self._largest_batch = sys.maxsize
        """That has not run out of memory."""

    def load(self, units: Sequence[int]) -> tuple[list[Any], list[int]]:
        """The items of these units in order, and the seed of each."""
        counts = self.dataset.table["count"][list(units)]
        places = np.arange(counts.sum()) - np.repeat(starts(counts)[:-1], counts)
        return self.load_items(np.repeat(np.array(units, np.int64), counts), places)

    def load_items(self, units: NDArray[np.int64], places: NDArray[np.int64]) -> tuple[list[Any], list[int]]:
        """One item from each of these units."""
        pairs = zip(self.dataset.table["id"][units].tolist(), places.tolist(), strict=True)
        return self.dataset.items_at(units, places), [int.from_bytes(whole_id(id_)[:8]) + at for id_, at in pairs]

    def first(self, count: int) -> Items:
        """A sample to probe the model with. Its windows are of one length, which any model accepts."""
        items, _ = self.load(range(min(count, len(self.dataset.table))))
        longest = max(map(self.spec.modality.length, items))
        items = [item for item in items if self.spec.modality.length(item) == longest]
        return Items.of(self.spec, [items[at % len(items)] for at in range(count)], list(range(count)))

    def batch_size(self, device: str) -> int:
        return self.spec.config.batch_size or self.spec.modality.batch_size(self.spec, device.startswith("cuda"))

    def batches(
        self, adapter: ModelAdapter, items: list[Any], seeds: list[int], size: int | None = None
    ) -> Iterator[tuple[list[int], Items]]:
        """Each batch, with its items' places in `items`. Windows of like length go together, to save padding."""
        size = size or self.batch_size(adapter.device)
        lengths = np.array([self.spec.modality.length(item) for item in items])
        order = np.argsort(-lengths, kind="stable")
        if adapter.accepts_padding:
            groups = [order]
        else:
            groups = np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)
        for group in groups:
            for start in range(0, len(group), size):
                places = group[start : start + size].tolist()
                yield places, Items.of(self.spec, [items[at] for at in places], [seeds[at] for at in places])

    def captured(
        self,
        adapter: ModelAdapter,
        sites: Mapping[str, Site],
        items: list[Any],
        seeds: list[int],
        log: Logger,
        is_mine: Callable[[int], bool] = lambda number: True,
    ) -> Iterator[tuple[list[int], Items, dict[str, Tensor]]]:
        """`batches`, each with its signals. Once the device has run out of memory, they are run in halves."""
        for number, (places, batch) in enumerate(self.batches(adapter, items, seeds)):
            while places and is_mine(number):
                part = places[: self._largest_batch]
                if batch.seeds != [seeds[at] for at in part]:
                    batch = Items.of(self.spec, [items[at] for at in part], [seeds[at] for at in part])
                try:
                    signals = capture(adapter, sites, batch)
                except DeviceMemoryError:
                    if len(part) == 1:
                        raise
                    self._largest_batch = (len(part) + 1) // 2
                    log.warning(
                        f"{self.spec.where}: out of device memory, so `batch_size` is now {self._largest_batch}"
                    )
                    continue
                yield part, batch, signals
                places = places[len(part) :]
