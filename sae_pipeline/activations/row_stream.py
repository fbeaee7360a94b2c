"""The order in which training sees one source's rows, and fetching them in that order."""

import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.reader import Activations, confirm_unchanged, row_addresses
from sae_pipeline.activations.rows import to_tensor
from sae_pipeline.activations.scattered import addresses_of, copy_rows, copying_threads, in_parts

_MOST_LENT = 12


class RowStream:
    """An endless stream of one source's rows, in which each epoch holds every row once.

    An epoch is a series of windows, each fully shuffled. Up to `shuffle_rows` there is one window. Above that a
    window is a buffer's worth of blocks, drawn from the whole split and read in order.
    Several threads may take rows at once, unless the stream is buffered.
    """

    def __init__(self, rows: Activations, seed: list[int], shuffle_rows: int, buffer_rows: int) -> None:
        self.rows, self.seed = rows, seed
        self.buffered = len(rows) > shuffle_rows
        self._block = max(min(512, buffer_rows // 256), 1) if self.buffered else len(rows)
        self._blocks_per_window = buffer_rows // self._block if self.buffered else 1
        self._epoch = self._window = -1
        self._resident: Tensor | None = None
        like = rows.gather(np.arange(0))
        self._dtype, self.row_bytes = to_tensor(like).dtype, rows.width * like.itemsize
        self._helpers, self._lock = ThreadPoolExecutor(copying_threads()), threading.Lock()
        buffer_size = min(self._block * self._blocks_per_window, len(rows)) * self.buffered
        self._buffer = np.empty((buffer_size, rows.width), like.dtype)  # it takes no memory until it is filled
        self._lent: list[tuple[NDArray[Any], weakref.ref[NDArray[Any]]]] = []

    def keep_on(self, device: str) -> None:
        """Copies all rows to the device. The order stays as it is."""
        self._window = -1
        self._resident = torch.empty(self.rows.shape, dtype=self._dtype, device=device)
        for start in range(0, len(self.rows), 65536):
            indexes = np.arange(start, min(start + 65536, len(self.rows)))
            self._resident[start : start + len(indexes)] = to_tensor(self.rows.gather(indexes))

    def take(self, position: int, count: int, pinned: bool = False) -> Tensor:
        """`count` rows from that place in the stream, in their stored precision."""
        rows = rest = self._empty(count, pinned)
        while len(rest):
            with self._lock:
                start = self._seek(position)
                picks = self._order[start : start + len(rest)]
            self._fill(picks, rest[: len(picks)])
            position, rest = position + len(picks), rest[len(picks) :]
        return rows

    def _empty(self, count: int, pinned: bool) -> Tensor:
        shape = count, self.rows.width
        if self._resident is not None:
            return self._resident.new_empty(shape)
        if pinned:
            return torch.empty(shape, dtype=self._dtype, pin_memory=True)
        # Fresh memory costs a fault per page, so a batch's is used again once no tensor refers to it.
        # Not by a finalizer: Python drops a Ctrl-C or a cancel that arrives while one runs.
        with self._lock:
            free = next((at for at, (old, user) in enumerate(self._lent) if user() is None and len(old) == count), None)
            if free is None:
                memory = torch.empty((count, self.row_bytes), dtype=torch.uint8).numpy()  # aligned to cache lines
            else:
                memory = self._lent.pop(free)[0]
            lent = memory.view(self._buffer.dtype)
            self._lent = [*self._lent[-_MOST_LENT:], (memory, weakref.ref(lent))]
        return to_tensor(lent)

    def _fill(self, picks: Any, out: Tensor) -> None:
        if self._resident is not None:
            torch.index_select(self._resident, 0, picks, out=out)
        elif self.buffered:
            in_parts(self._helpers, copy_rows, picks, out.view(torch.uint8).numpy())
        elif row_addresses(self.rows) is not None:
            confirm_unchanged(self.rows)
            copy_rows(picks, out.view(torch.uint8).numpy())
        else:
            self.rows.gather(picks, out.view(torch.uint8).numpy().view(self._buffer.dtype))

    def _seek(self, position: int) -> int:
        """Makes the window of that position current, and returns the position within it."""
        epoch, offset = divmod(position, len(self.rows))
        if epoch != self._epoch:
            blocks = np.random.default_rng([*self.seed, epoch]).permutation(math.ceil(len(self.rows) / self._block))
            self._firsts = blocks * self._block
            sizes = np.minimum(self._block, len(self.rows) - self._firsts)
            self._window_ends = np.cumsum(np.add.reduceat(sizes, np.arange(0, len(sizes), self._blocks_per_window)))
            self._epoch, self._window = epoch, -1
        window = int(np.searchsorted(self._window_ends, offset, "right"))
        if window != self._window:
            self._load(window)
        return offset - (int(self._window_ends[window - 1]) if window else 0)

    def _firsts_of(self, window: int) -> NDArray[np.int64]:
        return np.sort(self._firsts[window * self._blocks_per_window :][: self._blocks_per_window])

    def _indexes_of(self, window: int) -> NDArray[np.int64]:
        indexes = (self._firsts_of(window)[:, None] + np.arange(self._block)).ravel()
        return np.asarray(indexes[indexes < len(self.rows)])

    def _load(self, window: int) -> None:
        """The order holds the rows' addresses where they have any, and else their indexes."""
        places = None
        if self._resident is None:
            places = self._fill_buffer(window) if self.buffered else row_addresses(self.rows)
        random = np.random.default_rng([*self.seed, self._epoch, window + 1])
        self._order: Any = random.permutation(self._indexes_of(window) if places is None else places)
        if self._resident is not None:
            self._order = torch.from_numpy(self._order).to(self._resident.device)
        self._window = window

    def _fill_buffer(self, window: int) -> NDArray[np.int64]:
        indexes = self._indexes_of(window)
        if window != self._window + 1 or not window:
            self.rows.read_ahead(self._firsts_of(window), self._block)
        # Its errors are dropped: the gather of that window meets them again.
        self._helpers.submit(self.rows.read_ahead, self._firsts_of(window + 1), self._block)
        in_parts(self._helpers, self.rows.gather, indexes, self._buffer[: len(indexes)])
        return addresses_of(self._buffer[: len(indexes)])
