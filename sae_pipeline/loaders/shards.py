"""Shuffled batches straight from shards, for a training loop of one's own."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.activations.batches.shuffle_buffer import ShuffleBuffer
from sae_pipeline.activations.imports.tar_members import holds_site, member_rows, site_members
from sae_pipeline.activations.site_shards import SiteShards, recorded_roots
from sae_pipeline.activations.storage.rows import to_tensor
from sae_pipeline.config.imported_sets import ShardSite
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.store import units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.store import project_root_of

PathLike = str | os.PathLike[str]


class ShardLoader:
    """Float32 batches [batch_size, width] through a buffer of `buffer_rows`, refilled as it drains.

    Each pass gives every row once, in a new order, and ends with a short batch if rows are left over.
    """

    def __init__(
        self,
        shards: PathLike | Sequence[PathLike],
        site: str | dict[str, Any] | None = None,
        split: str = "train",
        *,
        batch_size: int = 1024,
        buffer_rows: int = 262_144,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        """`shards` is `<store>/shards/<set>` with `site` a site's name, or foreign tars and run folders with `site`
        as in the project file. Foreign tars have no holdout."""
        if batch_size < 1 or buffer_rows < 1:
            raise ConfigError("`batch_size` and `buffer_rows` must be at least 1.")
        self.batch_size, self._buffer_rows, self._device = batch_size, buffer_rows, device
        self._seed, self._epoch = seed, 0
        paths = [Path(shards)] if isinstance(shards, str | os.PathLike) else [Path(path) for path in shards]
        self._rows: int | None = None
        if len(paths) == 1 and (paths[0] / "manifest.json").exists():
            self._count, self._read = self._open_stored(Artifact(paths[0]), site, split)
        elif split != "train":
            raise ConfigError(f"Foreign tars have no split {split!r}. Import them with `shards:` to get a holdout.")
        else:
            self._count, self._read = _open_foreign(paths, ShardSite.model_validate(site or {}))

    def _open_stored(self, shards: Artifact, site: Any, split: str) -> tuple[int, Callable[[int], Tensor]]:
        names = list(shards.expect("shards").details["sites"])
        roots = recorded_roots(shards, project_root_of(shards.folder))
        stored = SiteShards(shards, str(site or (names[0] if len(names) == 1 else "")), roots)
        numbers = np.flatnonzero(stored.table["split"] == units.split_number(split))
        self._rows = int(stored.table["count"][numbers].sum())
        return len(numbers), lambda record: to_tensor(stored.read(numbers[record]).values)

    def __len__(self) -> int:
        if self._rows is None:
            raise TypeError("The number of rows in foreign tars is not known before they are read.")
        return math.ceil(self._rows / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        random = np.random.default_rng([self._seed, self._epoch])
        self._epoch += 1
        records = map(self._read, random.permutation(self._count))
        capacity = min(self._buffer_rows, self._rows or self._buffer_rows)
        return shuffled_batches(records, self.batch_size, capacity, self._device, random)


def _open_foreign(paths: list[Path], site: ShardSite) -> tuple[int, Callable[[int], Tensor]]:
    tars = []
    for path in paths:
        found = (
            [path] if path.is_file() else sorted(tar for tar in path.rglob("[!.]*.tar") if holds_site(tar.name, site))
        )
        if not found:
            raise DataError(f"{path} holds no {site.module or '*'}.tar. Correct the path or the site.")
        tars += found
    members = [(tar, member) for tar in tars for member in site_members(tar, site)]

    def read(record: int) -> Tensor:
        tar, member = members[record]
        return member_rows(member.read(tar), f"{tar}: {member.name}", site.channel_axis)[0]

    return len(members), read


def shuffled_batches(
    records: Iterable[Tensor], batch_size: int, capacity: int, device: str | torch.device, random: np.random.Generator
) -> Iterator[Tensor]:
    buffer = None
    for record in records:
        buffer = buffer or ShuffleBuffer(max(capacity, batch_size), record.shape[1], torch.float32, device)
        if record.shape[1] != (width := buffer.rows.shape[1]):
            raise DataError(f"Mixed widths: {record.shape[1]} and {width}. Check the site's `channel_axis`.")
        record = record[random.permutation(len(record))].to(device, torch.float32)
        while len(record):
            record = buffer.add(record)
            if buffer.is_full:
                yield buffer.draw(batch_size, random)
    if buffer is not None:
        rest = buffer.shuffled_slots(random)
        yield from (buffer.read(rest[start : start + batch_size]) for start in range(0, len(rest), batch_size))
