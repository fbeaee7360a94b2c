"""Fixed quotas per batch from any PyTorch loaders."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.datasets.quotas import Quotas
from sae_pipeline.errors import ConfigError, DataError

Fields = dict[Any, Any]
"""A batch's tensors or lists by field.

A bare tensor is the field "data", a tuple's fields are numbered, and a nested dict's are `(outer, inner)`.
"""


@dataclass
class MixedBatch:
    fields: Fields
    """Every field of any source, one entry per row. Rows whose source lacks it hold zeros, or None in a list."""
    masks: dict[Any, Tensor]
    """Per field, which rows really have it."""
    source: Tensor
    """Each row's index in the loader's `names`."""

    def __getitem__(self, field: Any) -> Any:
        return self.fields[field]


class MixedLoader:
    """Every batch has exactly `quotas[name]` rows from each loader, whatever batch sizes the loaders use.

    The source that lasts longest sets the epoch. A source that runs out starts again, reshuffled if its loader
    shuffles. With `join=False` a batch is a dict of per-source batches; otherwise it is a `MixedBatch`.
    """

    def __init__(
        self, loaders: Mapping[str, Iterable[Any]], quotas: Mapping[str, int] | None = None, *, join: bool = True
    ) -> None:
        quotas = quotas or {name: getattr(loader, "batch_size", None) or 0 for name, loader in loaders.items()}
        if not loaders or quotas.keys() != loaders.keys() or min(quotas.values()) < 1:
            raise ConfigError(f"Give `quotas` of at least one row for exactly these loaders: {', '.join(loaders)}.")
        self.names = list(loaders)
        self.quotas = dict(quotas)
        self._loaders = dict(loaders)
        self._join = join
        self._length = math.ceil(self._mix.batches_per_epoch({name: _rows_in(name, loaders[name]) for name in loaders}))

    @property
    def _mix(self) -> Quotas:
        return Quotas({name: self.quotas[name] for name in self.names})

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        streams = self._mix.take(lambda name, quota: _rebatch(name, self._loaders[name], quota))
        for _ in range(len(self)):
            batches = {name: next(stream) for name, stream in streams.items()}
            if self._join:
                yield self._joined([fields for fields, _ in batches.values()])
            else:
                yield {name: _like(fields, original) for name, (fields, original) in batches.items()}

    def _joined(self, batches: list[Fields]) -> MixedBatch:
        counts = self._mix.rows.values()
        fields = {}
        masks = {}
        for field in dict.fromkeys(field for batch in batches for field in batch):
            like = next(batch[field] for batch in batches if field in batch)
            parts = [batch.get(field, _blank(like, count)) for batch, count in zip(batches, counts, strict=True)]
            if len({part.shape[1:] if isinstance(part, Tensor) else None for part in parts}) > 1:
                raise DataError(f"The sources give {field!r} different shapes. Make them equal, or use join=False.")
            fields[field] = _concatenate(parts)
            masks[field] = self._mix.per_row([field in batch for batch in batches])
        return MixedBatch(fields, masks, self._mix.per_row(list(range(len(counts)))))


def _rows_in(name: str, loader: Any) -> int:
    """From the loader's sampler where it has one, and else by reading it once."""
    if isinstance(loader, Iterator):
        raise ConfigError(f"The source {name!r} can be read only once. Give a loader or a list.")
    dataset = getattr(loader, "dataset", None)
    indexed = isinstance(dataset, torch.utils.data.Dataset) and not isinstance(
        dataset, torch.utils.data.IterableDataset
    )
    if indexed and getattr(loader, "batch_size", None):
        rows = min(len(getattr(loader, "sampler", loader.dataset)), len(loader) * loader.batch_size)
    elif indexed and getattr(loader, "batch_sampler", None) is not None:
        rows = sum(map(len, loader.batch_sampler))
    else:
        rows = sum(_length(name, _fields(batch)) for batch in loader)
    if not rows:
        raise DataError(f"The source {name!r} is empty. Remove it, or turn off its `drop_last`.")
    return int(rows)


def _rebatch(name: str, loader: Iterable[Any], quota: int) -> Iterator[tuple[Fields, Any]]:
    waiting: list[Fields] = []
    rows = 0
    while True:
        batch = None
        for batch in loader:
            waiting.append(_fields(batch))
            rows += _length(name, waiting[-1])
            while rows >= quota:
                joined = {field: _concatenate([part[field] for part in waiting]) for field in waiting[0]}
                waiting = [{field: values[quota:] for field, values in joined.items()}]
                rows = rows - quota
                yield {field: values[:quota] for field, values in joined.items()}, batch
        if batch is None:
            raise DataError(f"The source {name!r} gave nothing when it was started again. Give a loader that restarts.")


def _members(batch: Any) -> Mapping[Any, Any] | None:
    """The named or numbered parts of a batch, or None if it is a single field."""
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if hasattr(batch, "_asdict"):
        return dict(batch._asdict())
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor | np.ndarray | Mapping | tuple | list):
        return dict(enumerate(batch))
    return batch if isinstance(batch, Mapping) else None


def _fields(batch: Any) -> Fields:
    fields: Fields = {}
    for field, values in (_members(batch) or {"data": batch}).items():
        if isinstance(values, Mapping):
            fields |= {(field, inner): part for inner, part in _fields(values).items()}
        elif isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in "biufc"):
            fields[field] = torch.as_tensor(values)
        else:
            fields[field] = list(values)
    return fields


def _like(fields: Fields, original: Any) -> Any:
    """The inverse of `_fields`, in the form that the source gave."""
    members = _members(original)
    if members is None:
        return fields["data"]
    parts = {
        field: _like({inner: fields[field, inner] for inner in _fields(values)}, values)
        if isinstance(values, Mapping)
        else fields[field]
        for field, values in members.items()
    }
    if isinstance(original, Mapping):
        return parts
    if type(original) in (tuple, list):
        return tuple(parts.values())
    return type(original)(**parts)


def _length(name: str, fields: Fields) -> int:
    lengths = {field: len(values) for field, values in fields.items()}
    if len(set(lengths.values())) != 1:
        raise DataError(f"The fields of a batch from {name!r} differ in length: {lengths}. Give one entry per row.")
    return next(iter(lengths.values()))


def _blank(like: Any, count: int) -> Any:
    if isinstance(like, Tensor):
        return like.new_zeros((count, *like.shape[1:]))
    return [None] * count


def _concatenate(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return [value for part in parts for value in part]
