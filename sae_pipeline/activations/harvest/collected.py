"""One site's rows in the order of their items, filled in from batches of any order."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.harvest.buffers import RowBuffers
from sae_pipeline.activations.storage.rows import are_finite, as_stored, check_range, to_tensor
from sae_pipeline.engine.hardware import HostCopy, to_device
from sae_pipeline.engine.store import units
from sae_pipeline.models.positions import KeptRows

_WIDEST = torch.complex128


class Collected(ABC):
    def __init__(self, counts: NDArray[np.int64], dtype: str) -> None:
        self.starts = units.starts(counts)
        self._counts = counts
        self._dtype = dtype

    def add(self, places: list[int], kept: KeptRows, signal: Tensor) -> None:
        """`places` are those of the batch's items among all."""
        counts = self._counts[places]
        assert np.array_equal(kept.counts, counts), "a batch gave other rows than were planned"
        if len(kept.numbers):
            targets = np.repeat(self.starts[places] - units.starts(counts)[:-1], counts) + np.arange(counts.sum())
            self._place(places, targets, kept, signal)

    @abstractmethod
    def _place(self, places: list[int], targets: NDArray[np.int64], kept: KeptRows, signal: Tensor) -> None: ...


class ToStore(Collected):
    """On the host, and checked. A batch's rows leave a GPU while it computes the next.

    NumPy copies them on one core: torch's threads would wait for each other while the writer has a core.
    """

    def __init__(self, counts: NDArray[np.int64], width: int, dtype: str, buffers: RowBuffers, site: str) -> None:
        super().__init__(counts, dtype)
        self.values = buffers.take(site, int(self.starts[-1]), width, dtype)
        self._site = site
        self.where = np.empty((len(self.values), 3), np.int32)
        self._on_the_way: tuple[list[int], HostCopy] | None = None

    def _place(self, places: list[int], targets: NDArray[np.int64], kept: KeptRows, signal: Tensor) -> None:
        self.where[targets] = kept.where(places)
        dtype = getattr(torch, self._dtype)
        if signal.is_cpu and kept.are_most:
            candidates = as_stored(kept.candidates(signal).to(dtype).contiguous())
            if self._copied(places, candidates, kept.numbers):
                return
        rows = kept.rows(signal)
        leaving = HostCopy(rows.to(dtype), *rows.aminmax())
        self.settle()
        self._on_the_way = places, leaving

    def _copied(self, places: list[int], source: NDArray[Any], numbers: NDArray[np.int64]) -> bool:
        """False at a value that is not finite. Each item is looked at while it is in cache."""
        for place, own in zip(places, np.split(numbers, self._counts[places].cumsum()[:-1]), strict=True):
            target = self.values[self.starts[place] : self.starts[place + 1]]
            is_one_stretch = len(own) and own[-1] - own[0] == len(own) - 1
            target[:] = rows = source[own[0] : own[-1] + 1] if is_one_stretch else source[own]
            if not are_finite(rows):
                return False
        return True

    def settle(self) -> None:
        if self._on_the_way:
            places = self._on_the_way[0]
            (rows, *extremes) = self._on_the_way[1].arrived()
            check_range(torch.stack(extremes), self._dtype, self._site)
            self._copied(places, as_stored(rows), np.arange(len(rows)))
            self._on_the_way = None


class ToTrain(Collected):
    """On the model's device."""

    def __init__(
        self, counts: NDArray[np.int64], width: int, dtype: str, buffers: RowBuffers, site: str, device: str
    ) -> None:
        super().__init__(counts, dtype)
        shape = int(self.starts[-1]) + 1, width
        if device == "cpu":
            self._memory = to_tensor(buffers.take(site, *shape, dtype))
        else:
            self._memory = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        self.values = self._memory[:-1]

    def _place(self, places: list[int], targets: NDArray[np.int64], kept: KeptRows, signal: Tensor) -> None:
        memory = self._memory
        if memory.is_cpu and kept.are_most:  # a spare last row takes the others, which saves a copy
            rows = kept.candidates(signal)
            everywhere = np.full(kept.candidate_count, len(self.values))
            everywhere[kept.numbers] = targets
            targets = everywhere
        else:
            rows = kept.rows(signal)
        rows = rows.to(memory).contiguous()
        offsets = rows[0].nbytes | rows.data_ptr() | rows.storage_offset() * rows.itemsize
        if memory.is_cpu and offsets % _WIDEST.itemsize == 0:
            # torch copies element by element, so wider elements are faster.
            memory = memory.view(_WIDEST)
            rows = rows.view(_WIDEST)
        memory.index_copy_(0, to_device(torch.from_numpy(targets), memory.device), rows)

    def zero(self, items: NDArray[np.bool_]) -> None:
        if items.any():
            rows = torch.from_numpy(np.flatnonzero(np.repeat(items, self._counts)))
            self.values.index_fill_(0, rows.to(self.values.device), 0)
