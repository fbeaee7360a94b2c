"""A dataset's units as batches for a model."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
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
from sae_pipeline.models.long_texts import as_embedded, first_windows, with_later_windows

_DOCUMENTS_PER_GROUP = 2048


def batch_places(adapter: ModelAdapter, lengths: list[int], size: int | None = None) -> Iterator[list[int]]:
    """The items of each batch. Those of like length go together, to save padding."""
    spec = adapter.spec
    size = size or spec.config.batch_size
    usual_size = spec.modality.batch_size(spec, adapter.device.startswith("cuda"))
    order = np.argsort(-np.array(lengths), kind="stable")
    if adapter.accepts_padding:
        groups = [order]
    else:
        groups = np.split(order, np.flatnonzero(np.diff(np.array(lengths)[order])) + 1)
    has_own_length = spec.takes_documents and "pad_to" not in spec.text and "padding" not in spec.config.keep
    for group in groups:
        while len(group):
            count = size or usual_size
            if has_own_length and not size:  # as many tokens as full windows would have
                count = max(usual_size * spec.text["context"] // lengths[group[0]], 1)
            yield group[:count].tolist()
            group = group[count:]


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
        items = as_embedded(self.spec, self.dataset.items_at(units, places), lambda: self._tokenizer)
        return items, [int.from_bytes(whole_id(id_)[:8]) + at for id_, at in pairs]

    @cached_property
    def _tokenizer(self) -> Any:
        return self.spec.pretrained_tokenizer().tokenizer()

    def first(self, count: int) -> Items:
        """A sample to probe the model with. Its windows are of one length, which any model accepts."""
        items = first_windows(self.spec, self.load(range(min(count, len(self.dataset.table))))[0])
        longest = max(map(self.spec.modality.length, items))
        items = [item for item in items if self.spec.modality.length(item) == longest]
        return Items.of(self.spec, [items[at % len(items)] for at in range(count)], list(range(count)))

    def batch_size(self, device: str) -> int:
        return self.spec.config.batch_size or self.spec.modality.batch_size(self.spec, device.startswith("cuda"))

    def group_size(self, device: str) -> int:
        """So many items are sorted by length together."""
        if self.spec.takes_documents and not self.spec.config.batch_size:
            return _DOCUMENTS_PER_GROUP
        return self.batch_size(device) * self.spec.modality.batches_per_group

    def batches(
        self, adapter: ModelAdapter, items: list[Any], seeds: list[int], size: int | None = None
    ) -> Iterator[tuple[list[int], Items]]:
        """Each batch, with its items' places in `items`. Of a long document, it has the first window."""
        windows = first_windows(self.spec, items)
        for places in batch_places(adapter, list(map(self.spec.modality.length, windows)), size):
            yield places, Items.of(self.spec, [windows[at] for at in places], [seeds[at] for at in places])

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
                own = [items[at] for at in part]
                if batch.seeds != [seeds[at] for at in part]:
                    batch = Items.of(self.spec, first_windows(self.spec, own), [seeds[at] for at in part])
                try:
                    signals = capture(adapter, sites, batch)
                    if self.spec.takes_documents:
                        signals = with_later_windows(adapter, sites, own, batch, signals)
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
