"""Shuffled training batches. Batch n is a function of the seed, the data and the settings, so resuming is a seek."""

import math
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.activations.batches.blend import Blend, are_new
from sae_pipeline.activations.batches.prefetch import prefetched
from sae_pipeline.activations.batches.row_stream import BlendedStream, RowStream
from sae_pipeline.activations.batches.streamed_rows import StreamedRows
from sae_pipeline.activations.storage.paired import widths_of
from sae_pipeline.activations.storage.reader import Activations, divided
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.datasets.quotas import Quotas
from sae_pipeline.engine.hardware import on_device
from sae_pipeline.errors import ConfigError

_PREFETCH = 2
_MOST_THREADS = 4
_SHARE_OF_FREE_DEVICE_MEMORY = 0.5


def training_rows(source: Activations) -> int:
    return source.stream.rows if source.stream else len(source)


class Mixture:
    """Batches with a fixed number of rows from each source, in the order of the sources' names."""

    def __init__(
        self, sources: dict[str, Activations], quotas: dict[str, int], seed: int, shuffle_rows: int, buffer_rows: int
    ) -> None:
        """A streamed source comes as its stored sample."""
        names = sorted(sources)
        if len(set(map(widths_of, sources.values()))) > 1:
            widths = ", ".join(f"{name} has width {' → '.join(map(str, widths_of(sources[name])))}" for name in names)
            raise ConfigError(f"Sources of unequal widths cannot be mixed: {widths}. Remove some from `data`.")
        self._quotas = Quotas({name: quotas[name] for name in names})
        self._shuffling = shuffle_rows, buffer_rows
        self._streams: dict[str, RowStream | BlendedStream] = {
            name: RowStream(sources[name], [seed, number], shuffle_rows, buffer_rows)
            for number, name in enumerate(names)
        }
        self.streamed = {
            name: StreamedRows(stream, [seed, number])
            for number, name in enumerate(names)
            if (stream := sources[name].stream)
        }
        self._seed = seed
        self.batch_size = self._quotas.batch_size
        self.width = sources[names[0]].width
        self.widths = widths_of(sources[names[0]])
        self.stats = Stats.mix([sources[name].stats for name in names], [quotas[name] for name in names])
        self.variances = {name: float(sources[name].stats.variance.sum()) for name in names}
        self.batches_per_epoch = self._quotas.batches_per_epoch(
            {name: training_rows(rows) for name, rows in sources.items()}
        )

    def blend_in(self, name: str, blend: Blend, seen: Path | None) -> Activations:
        """Puts a source's new rows first, before any batch is taken. Returns those of them that are stored."""
        whole = self._streams[name]
        assert isinstance(whole, RowStream)
        new, old = divided(whole.rows, lambda ids: are_new(ids, seen, blend.natural))
        streamed = self.streamed.get(name)
        if streamed:
            streamed.blend_in(blend)
            return new
        parts = (new, old) if len(new) and len(old) else (whole.rows,)
        streams = [RowStream(rows, [*whole.seed, blend.update, n], *self._shuffling) for n, rows in enumerate(parts)]
        if streams[1:]:
            self._streams[name] = BlendedStream(whole, streams[0], streams[1], blend)
        else:
            self._streams[name] = streams[0]
        return new

    def lacking(self, batches: int) -> list[str]:
        """The streamed sources that must get another round before so many batches can be taken."""
        return [name for name, rows in self.streamed.items() if rows.held < batches * self._quotas.rows[name]]

    def batch(self, number: int, pinned: bool = False, device: str | None = None) -> Tensor:
        """With streamed sources, batches must be taken in order, and for the device that those are on."""

        def part(name: str, quota: int) -> Tensor:
            if name in self.streamed:
                return self.streamed[name].take(quota)
            rows = self._streams[name].take(number * quota, quota, pinned)
            return rows.to(device) if device else rows

        first, *others = self._quotas.take(part).values()
        if not others:
            return first
        return torch.cat([part.float() for part in (first, *others)])

    @property
    def quotas(self) -> list[int]:
        return list(self._quotas.rows.values())

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """About that many rows in the mixture's proportions, from all over the data, and their sources' numbers."""
        most = math.ceil(self.batches_per_epoch * self.batch_size)
        parts = []
        for name, quota in self._quotas.rows.items():
            stream = self._streams[name]
            size = math.ceil(min(count, most) * quota / self.batch_size)
            rows = len(stream.rows)
            picks = np.random.default_rng(stream.seed).choice(rows, size, replace=size > rows)
            parts.append(stream.rows[np.sort(picks)])
        sources = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
        order = np.random.default_rng([self._seed, 0]).permutation(len(sources))
        return torch.cat(parts)[order], sources[order]

    def iterate(self, first: int, last: int, device: str) -> Generator[Tensor, None, None]:
        """Batches on the device. They stay there if they fit, and else threads gather them ahead."""
        if self.streamed:
            yield from (self.batch(number, device=device) for number in range(first, last))
            return
        on_gpu = device.startswith("cuda")
        rows = sum(len(stream.rows) for stream in self._streams.values())
        worthwhile = on_gpu and (last - first) * self.batch_size >= rows / 2
        if worthwhile and self._stored_bytes() < _SHARE_OF_FREE_DEVICE_MEMORY * torch.cuda.mem_get_info(device)[0]:
            for stream in self._streams.values():
                stream.keep_on(device)
            yield from map(self.batch, range(first, last))
            return
        copier = torch.cuda.Stream(device) if on_gpu else None

        def fetch(number: int) -> Tensor:
            if copier is None:
                return self.batch(number)
            with on_device(device), torch.cuda.stream(copier):
                batch = self.batch(number, pinned=True).pin_memory().to(device, non_blocking=True)
            copier.synchronize()  # holds up only this thread
            return batch

        threads = (
            1
            if any(stream.buffered for stream in self._streams.values())
            else min(torch.get_num_threads(), _MOST_THREADS)
        )
        with closing(prefetched(fetch, range(first, last), threads, threads + _PREFETCH)) as batches:
            for batch in batches:
                if on_gpu:
                    batch.record_stream(torch.cuda.current_stream(device))
                yield batch.to(device)

    def _stored_bytes(self) -> int:
        return sum(len(stream.rows) * stream.row_bytes for stream in self._streams.values())
