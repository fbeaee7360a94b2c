"""Shuffled training batches. Batch n is a function of the seed, the data and the settings, so resuming is a seek."""

import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.reader import Activations
from sae_pipeline.activations.rows import to_tensor
from sae_pipeline.activations.stats import Stats
from sae_pipeline.errors import ConfigError

_PREFETCH = 4
_SHARE_OF_FREE_DEVICE_MEMORY = 0.5


class RowStream:
    """An endless stream of one source's rows, in which each epoch holds every row once.

    An epoch is a series of windows, each fully shuffled. Up to `shuffle_rows` there is one window. Above that a
    window is a buffer's worth of blocks, drawn from the whole split and read in order.
    """

    def __init__(self, rows: Activations, seed: list[int], shuffle_rows: int, buffer_rows: int) -> None:
        self.rows, self.seed = rows, seed
        self._buffered = len(rows) > shuffle_rows
        self._block = max(min(512, buffer_rows // 256), 1) if self._buffered else len(rows)
        self._blocks_per_window = buffer_rows // self._block if self._buffered else 1
        self._epoch = self._window = -1
        self._resident: Tensor | None = None

    def keep_on(self, device: str) -> None:
        """Copies all rows to the device. The order stays as it is."""
        self._window = -1
        like = to_tensor(self.rows.gather(np.arange(0)))
        self._resident = torch.empty(self.rows.shape, dtype=like.dtype, device=device)
        for start in range(0, len(self.rows), 65536):
            indexes = np.arange(start, min(start + 65536, len(self.rows)))
            self._resident[start : start + len(indexes)] = to_tensor(self.rows.gather(indexes))

    def take(self, position: int, count: int) -> Tensor:
        """`count` rows from that place in the stream, in their stored precision."""
        parts = []
        while count:
            start = self._seek(position)
            picks = self._order[start : start + count]
            if self._resident is not None:
                parts.append(self._resident[self._indexes_on_device[start : start + count]])
            else:
                parts.append(to_tensor(self._buffer[picks] if self._buffered else self.rows.gather(picks)))
            position, count = position + len(picks), count - len(picks)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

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

    def _load(self, window: int) -> None:
        indexes = (self._firsts_of(window)[:, None] + np.arange(self._block)).ravel()
        indexes = indexes[indexes < len(self.rows)]
        self._order = np.random.default_rng([*self.seed, self._epoch, window + 1]).permutation(len(indexes))
        if self._resident is not None:
            self._indexes_on_device = torch.from_numpy(indexes[self._order]).to(self._resident.device)
        elif self._buffered:
            if window != self._window + 1 or not window:
                self.rows.read_ahead(self._firsts_of(window), self._block)
            if not hasattr(self, "_buffer"):
                like = self.rows.gather(indexes[:0])
                size = min(self._block * self._blocks_per_window, len(self.rows))
                self._buffer: NDArray[Any] = np.empty((size, self.rows.width), like.dtype)
            self.rows.gather(indexes, self._buffer[: len(indexes)])
            self.rows.read_ahead(self._firsts_of(window + 1), self._block)
        self._window = window


class Mixture:
    """Batches with a fixed number of rows from each source, in the order of the sources' names."""

    def __init__(
        self, sources: dict[str, Activations], quotas: dict[str, int], seed: int, shuffle_rows: int, buffer_rows: int
    ) -> None:
        names = sorted(sources)
        if len({rows.width for rows in sources.values()}) > 1:
            widths = ", ".join(f"{name} has width {sources[name].width}" for name in names)
            raise ConfigError(f"Sources of unequal widths cannot be mixed: {widths}. Remove some from `data`.")
        self._quotas = [quotas[name] for name in names]
        self._streams = [RowStream(sources[name], [seed, n], shuffle_rows, buffer_rows) for n, name in enumerate(names)]
        self.batch_size, self.width = sum(self._quotas), sources[names[0]].width
        self.stats = Stats.mix([sources[name].stats for name in names], self._quotas)
        self.batches_per_epoch = max(len(sources[name]) / quotas[name] for name in names)
        """The source that lasts longest sets it."""

    def batch(self, number: int) -> Tensor:
        parts = [stream.take(number * quota, quota) for stream, quota in zip(self._streams, self._quotas, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts])

    def sample(self, count: int) -> Tensor:
        """About that many rows in the mixture's proportions, from all over the data, as float32."""
        most = math.ceil(self.batches_per_epoch * self.batch_size)
        parts = []
        for stream, quota in zip(self._streams, self._quotas, strict=True):
            size, rows = math.ceil(min(count, most) * quota / self.batch_size), len(stream.rows)
            picks = np.random.default_rng(stream.seed).choice(rows, size, replace=size > rows)
            parts.append(stream.rows[np.sort(picks)])
        joined = torch.cat(parts)
        return joined[np.random.default_rng(self._streams[0].seed).permutation(len(joined))]

    def iterate(self, first: int, last: int, device: str) -> Generator[Tensor, None, None]:
        """Batches on the device. They stay there if they fit, and else a thread gathers them ahead."""
        on_gpu = device.startswith("cuda")
        rows = sum(len(stream.rows) for stream in self._streams)
        worthwhile = on_gpu and (last - first) * self.batch_size >= rows / 2
        if worthwhile and self._stored_bytes() < _SHARE_OF_FREE_DEVICE_MEMORY * torch.cuda.mem_get_info(device)[0]:
            for stream in self._streams:
                stream.keep_on(device)
            yield from map(self.batch, range(first, last))
            return
        copier = torch.cuda.Stream(device) if on_gpu else None

        def fetch(number: int) -> Tensor:
            if copier is None:
                return self.batch(number)
            with torch.cuda.stream(copier):
                batch = self.batch(number).pin_memory().to(device, non_blocking=True)
            copier.synchronize()  # holds up only this thread
            return batch

        ahead: deque[Future[Tensor]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for number in range(first, last):
                coming = range(number + len(ahead), min(number + _PREFETCH, last))
                ahead.extend(pool.submit(fetch, each) for each in coming)
                batch = ahead.popleft().result()
                if on_gpu:
                    batch.record_stream(torch.cuda.current_stream(device))
                yield batch.to(device)

    def _stored_bytes(self) -> int:
        return sum(len(stream.rows) * stream.rows.gather(np.arange(1)).nbytes for stream in self._streams)
