"""A dataset's units as batches for a model."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.store.units import whole_id


class InputBatcher:
    def __init__(self, spec: ModelSpec, dataset: DatasetUnits) -> None:
        self.spec, self.dataset = spec, dataset

    def load(self, units: Sequence[int]) -> tuple[list[Any], list[int]]:
        """The items of these units in order, and the seed of each."""
        items: list[Any] = []
        seeds: list[int] = []
        for unit in units:
            own = self.dataset.items(unit)
            items += own
            seed = int.from_bytes(whole_id(self.dataset.table["id"][unit])[:8])
            seeds += range(seed, seed + len(own))
        return items, seeds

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
        groups = [order] if adapter.accepts_padding else np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)
        for group in groups:
            for start in range(0, len(group), size):
                places = group[start : start + size].tolist()
                yield places, Items.of(self.spec, [items[at] for at in places], [seeds[at] for at in places])
