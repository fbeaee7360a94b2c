"""Shuffled batches straight from shards, for a training loop of one's own."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed
from torch.utils.data import IterableDataset, get_worker_info

from sae_pipeline.activations.batches.shuffle_buffer import ShuffleBuffer
from sae_pipeline.activations.details import SetDetails
from sae_pipeline.activations.imports.tar_members import holds_site, member_rows, site_members
from sae_pipeline.activations.site_shards import SiteShards, recorded_roots
from sae_pipeline.activations.storage.rows import to_tensor
from sae_pipeline.config.imported_sets import ShardSite
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.store import project_root_of
from sae_pipeline.errors import ConfigError, DataError

PathLike = str | os.PathLike[str]


class ShardLoader(IterableDataset[Tensor]):
    """Float32 batches [batch_size, width] through a buffer of `buffer_rows`, refilled as it drains.

    Each pass gives every row once, in a new order, and ends with a short batch if rows are left over.
    The ranks of `torch.distributed`, and the workers of a `DataLoader`, each take their own share of the records.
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
        self.batch_size = batch_size
        self._buffer_rows = buffer_rows
        self._device = device
        self._seed = seed
        self._epoch = 0
        if isinstance(shards, str | os.PathLike):
            paths = [Path(shards)]
        else:
            paths = [Path(path) for path in shards]
        self._records: _StoredRecords | _ForeignRecords
        if len(paths) == 1 and (paths[0] / "manifest.json").exists():
            self._records = _StoredRecords(paths[0], site, split)
        elif split != "train":
            raise ConfigError(f"Foreign tars have no split {split!r}. Import them with `shards:` to get a holdout.")
        else:
            self._records = _ForeignRecords(paths, ShardSite.model_validate(site or {}))

        # Asked here, since a worker process does not know its rank.
        self._numbers = np.arange(len(self._records))
        if distributed.is_available() and distributed.is_initialized():
            self._numbers = self._numbers[distributed.get_rank() :: distributed.get_world_size()]

    def __len__(self) -> int:
        """This rank's batches in one pass. Each worker of a `DataLoader` may add a short one."""
        rows = self._records.rows_in(self._numbers)
        if rows is None:
            raise TypeError("The number of rows in foreign tars is not known before they are read.")
        return math.ceil(rows / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        numbers = self._numbers
        seeds = [self._seed, self._epoch]
        self._epoch += 1
        worker = get_worker_info()
        if worker:
            numbers = numbers[worker.id :: worker.num_workers]
            seeds.append(worker.seed)  # a new worker starts at the first epoch again, but has a new seed
        random = np.random.default_rng(seeds)
        records = map(self._records.read, numbers[random.permutation(len(numbers))].tolist())
        capacity = min(self._buffer_rows, self._records.rows_in(numbers) or self._buffer_rows)
        return shuffled_batches(records, self.batch_size, capacity, self._device, random)


class _StoredRecords:
    """One split of one site of `shards/<set>`."""

    def __init__(self, folder: Path, site: Any, split: str) -> None:
        self._arguments = (folder.resolve(), site, split)
        shards = Artifact(folder).expect("shards")
        names = list(SetDetails.of(shards).sites)
        only_name = names[0] if len(names) == 1 else ""
        self._site = SiteShards(shards, str(site or only_name), recorded_roots(shards, project_root_of(shards.folder)))
        self._units = np.flatnonzero(self._site.table["split"] == units.split_number(split))

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is not forked opens the same version for itself."""
        return _StoredRecords, self._arguments

    def __len__(self) -> int:
        return len(self._units)

    def rows_in(self, numbers: NDArray[np.int64]) -> int | None:
        return int(self._site.table["count"][self._units[numbers]].sum())

    def read(self, number: int) -> Tensor:
        return to_tensor(self._site.read(self._units[number]).values)


class _ForeignRecords:
    """One site's members of tars that another script wrote."""

    def __init__(self, paths: list[Path], site: ShardSite) -> None:
        self._site = site
        tars = [tar for path in paths for tar in _tars_at(path, site)]
        self._members = [(tar, member) for tar in tars for member in site_members(tar, site)]

    def __len__(self) -> int:
        return len(self._members)

    def rows_in(self, numbers: NDArray[np.int64]) -> int | None:
        return None

    def read(self, number: int) -> Tensor:
        tar, member = self._members[number]
        return member_rows(member.read(tar), f"{tar}: {member.name}", self._site.channel_axis)[0]


def _tars_at(path: Path, site: ShardSite) -> list[Path]:
    if path.is_file():
        return [path]
    found = sorted(tar for tar in path.rglob("[!.]*.tar") if holds_site(tar.name, site))
    if not found:
        raise DataError(f"{path} holds no {site.module or '*'}.tar. Correct the path or the site.")
    return found


def shuffled_batches(
    records: Iterable[Tensor], batch_size: int, capacity: int, device: str | torch.device, random: np.random.Generator
) -> Iterator[Tensor]:
    buffer = None
    for record in records:
        buffer = buffer or ShuffleBuffer(max(capacity, batch_size), record.shape[1], torch.float32, device)
        width = buffer.rows.shape[1]
        if record.shape[1] != width:
            raise DataError(f"Mixed widths: {record.shape[1]} and {width}. Check the site's `channel_axis`.")
        record = record[random.permutation(len(record))].to(device, torch.float32)
        while len(record):
            record = buffer.add(record)
            if buffer.is_full:
                yield buffer.draw(batch_size, random)
    if buffer is not None:
        rest = buffer.shuffled_slots(random)
        yield from (buffer.read(rest[start : start + batch_size]) for start in range(0, len(rest), batch_size))
