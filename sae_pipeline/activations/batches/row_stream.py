"""The order in which training sees one source's rows, and fetching them in that order."""

import math
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.batches.blend import Blend
from sae_pipeline.activations.batches.shuffle_buffer import ShuffleBuffer
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.activations.storage.rows import to_tensor


class RowStream:
    """An endless stream of one source's rows, in which each epoch holds every row once.

    An epoch is a series of windows, each fully shuffled. Up to `shuffle_rows` there is one window. Above that a
    window is a buffer's worth of blocks, drawn from the whole split and read in order.
    Several threads may take rows at once, unless the stream is buffered.
    """

    def __init__(self, rows: Activations, seed: list[int], shuffle_rows: int, buffer_rows: int) -> None:
        self.rows = rows
        self.seed = seed
        self.buffered = len(rows) > shuffle_rows
        self._block = max(min(512, buffer_rows // 256), 1) if self.buffered else len(rows)
        self._blocks_per_window = buffer_rows // self._block if self.buffered else 1
        self._epoch = self._window = -1
        self._resident: Tensor | None = None
        like = rows.gather(np.arange(0))
        self._stored_as = like.dtype
        self._dtype = to_tensor(like).dtype
        self.row_bytes = rows.width * like.itemsize
        self._lock = threading.Lock()
        capacity = min(self._block * self._blocks_per_window, len(rows)) if self.buffered else 0
        self._buffer = ShuffleBuffer(capacity, rows.width, self._dtype)  # it takes no memory until it is filled

    def keep_on(self, device: str) -> None:
        """Copies all rows to the device. The order stays as it is."""
        self._window = -1
        self._resident = torch.empty(self.rows.shape, dtype=self._dtype, device=device)
        for start in range(0, len(self.rows), 65536):
            indexes = np.arange(start, min(start + 65536, len(self.rows)))
            self._resident[start : start + len(indexes)] = to_tensor(self.rows.gather(indexes))

    def take(self, position: int, count: int, pinned: bool = False) -> Tensor:
        """`count` rows from that place in the stream, in their stored precision."""
        if self._resident is None:
            rows = rest = torch.empty((count, self.rows.width), dtype=self._dtype, pin_memory=pinned)
        else:
            rows = rest = self._resident.new_empty((count, self.rows.width))
        while len(rest):
            with self._lock:
                start = self._seek(position)
                picks = self._order[start : start + len(rest)]
            self._fill(picks, rest[: len(picks)])
            position = position + len(picks)
            rest = rest[len(picks) :]
        return rows

    def _fill(self, picks: Any, out: Tensor) -> None:
        if self._resident is not None:
            torch.index_select(self._resident, 0, picks, out=out)
        elif self.buffered:
            self._buffer.read(picks, out)
        else:
            self._gather(picks, out)

    def _gather(self, indexes: NDArray[np.int64], out: Tensor) -> None:
        self.rows.gather(indexes, out.view(torch.uint8).numpy().view(self._stored_as))

    def _seek(self, position: int) -> int:
        """Makes the window of that position current, and returns the position within it."""
        epoch, offset = divmod(position, len(self.rows))
        if epoch != self._epoch:
            blocks = np.random.default_rng([*self.seed, epoch]).permutation(math.ceil(len(self.rows) / self._block))
            self._firsts = blocks * self._block
            sizes = np.minimum(self._block, len(self.rows) - self._firsts)
            self._window_ends = np.cumsum(np.add.reduceat(sizes, np.arange(0, len(sizes), self._blocks_per_window)))
            self._epoch = epoch
            self._window = -1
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
        """The order holds the buffer's slots where that is used, and else the rows' indexes."""
        indexes = self._indexes_of(window)
        random = np.random.default_rng([*self.seed, self._epoch, window + 1])
        self._order: Any
        if self._resident is not None:
            self._order = torch.from_numpy(random.permutation(indexes)).to(self._resident.device)
        elif self.buffered:
            if window != self._window + 1 or not window:
                self.rows.read_ahead(self._firsts_of(window), self._block)
            following = (self._firsts_of(window + 1), self._block)
            threading.Thread(target=self.rows.read_ahead, args=following, daemon=True).start()
            self._gather(indexes, self._buffer.replace_all(len(indexes)))
            self._order = self._buffer.shuffled_slots(random)
        else:
            self._order = random.permutation(indexes)
        self._window = window


class BlendedStream:
    """A source's new and old rows, each in a stream of its own."""

    def __init__(self, whole: RowStream, new: RowStream, old: RowStream, blend: Blend) -> None:
        self.rows = whole.rows
        self.seed = whole.seed
        self.row_bytes = whole.row_bytes
        self.buffered = whole.buffered
        self._new = new
        self._old = old
        self._blend = blend

    def keep_on(self, device: str) -> None:
        for stream in (self._new, self._old):
            stream.keep_on(device)

    def take(self, position: int, count: int, pinned: bool = False) -> Tensor:
        first = self._blend.new_before(position)
        last = self._blend.new_before(position + count)
        return torch.cat([self._new.take(first, last - first), self._old.take(position - first, count - last + first)])
