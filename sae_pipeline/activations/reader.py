"""Reading published rows by index."""

import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.mapping import map_array, will_need
from sae_pipeline.activations.rows import STORED_AS, read_npy_header, to_tensor
from sae_pipeline.activations.stats import Stats
from sae_pipeline.config.project import resolve_path
from sae_pipeline.errors import StoreError
from sae_pipeline.store import units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import digest_file, stamp
from sae_pipeline.store.origins import Origin, Origins, label_of
from sae_pipeline.store.segments import load_table
from sae_pipeline.store.store import project_root_of

MAX_MAPPED_FILES = 1024
_confirmed: set[tuple[Any, ...]] = set()


class Activations:
    """One split's rows, or with `split=None` all of them. It keeps reading the version that it opened."""

    def __init__(self, artifact: Artifact, split: str | None) -> None:
        self._artifact, self._split = artifact.expect("memmaps"), split
        self.width: int = artifact.details["width"]
        self._stored_as = np.dtype(STORED_AS[artifact.details["dtype"]])
        table = load_table(artifact)
        self._units = np.flatnonzero(table["split"] == units.split_number(split) if split else table["count"])
        self._table = table[self._units]
        self._starts = units.starts(self._table["count"])
        self._segments, self._shifts = self._table["segment"].copy(), self._table["offset"] - self._starts[:-1]
        self._origins = Origins(artifact)
        self._external = _external_file(artifact) if artifact.manifest.external else None
        self._external_stamp = artifact.manifest.external.get("stamp")
        self._maps: OrderedDict[tuple[int, str], NDArray[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Activations, (self._artifact, self._split)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @cached_property
    def stats(self) -> Stats:
        """Of the training split, whichever split this is."""
        mean, variance, count = np.load(self._artifact.checked("stats.npy"))
        return Stats(mean, variance, int(count[0]), self._artifact.details.get("normalized", False))

    def __getitem__(self, index: Any) -> Tensor:
        """Raw rows as float32, for an integer, a slice or a list of indexes."""
        indexes = self._indexes(index)
        return to_tensor(self.gather(indexes.ravel())).float().reshape(*indexes.shape, self.width)

    def origin(self, index: int) -> Origin:
        (unit,), ((item, position, timestep),) = self.places(self._indexes([operator.index(index)]))
        number = int(self._units[unit])
        path, first_item = self._origins.path(number), int(self._origins.table["item"][number])
        label = label_of(path) if self._artifact.details["source"]["kind"] != "imported" else None
        return Origin(path, first_item + int(item), int(position), None if timestep < 0 else int(timestep), label)

    def _indexes(self, index: Any) -> NDArray[np.int64]:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        indexes = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
        if indexes.dtype == bool and indexes.shape == (len(self),):
            return np.flatnonzero(indexes)
        if isinstance(index, tuple) or (indexes.size and indexes.dtype.kind not in "iu"):
            raise IndexError("Index rows with an integer, a slice or a list of integers.")
        if indexes.size and not -len(self) <= indexes.min() <= indexes.max() < len(self):
            raise IndexError(f"A row index is out of range for a split of {len(self):,}.")
        return np.asarray(indexes.astype(np.int64) % max(len(self), 1))

    def gather(self, indexes: NDArray[np.int64], out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Rows as they are stored, by one gather from each segment. The indexes must be in range."""
        out = np.empty((len(indexes), self.width), self._stored_as) if out is None else out
        confirm_unchanged(self)
        return self._gather("npy", indexes, out)

    @property
    def unit_starts(self) -> NDArray[np.int64]:
        """The first row of each of this split's units, followed by the number of rows."""
        return self._starts

    def places(self, indexes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """Each row's unit in this split, and its item in that unit, position and timestep."""
        unit = np.searchsorted(self._starts, indexes, "right") - 1
        if not self._external:
            return unit, self._gather("where.npy", indexes, np.empty((len(indexes), 3), np.int32))
        item, position = np.divmod(indexes - self._starts[unit], self._artifact.manifest.external["positions"])
        return unit, np.stack([item, position, np.full_like(item, -1)], 1)

    @cached_property
    def _addresses(self) -> NDArray[np.int64] | None:
        """Of every row, valid while this object lives; or None if they lie in too many files to map at once."""
        segments, of_unit = np.unique(self._segments, return_inverse=True)
        if len(segments) > MAX_MAPPED_FILES:
            return None
        self._addressed = [self._map(int(segment), "npy") for segment in segments]
        bases, size = np.array([rows.ctypes.data for rows in self._addressed]), self.width * self._stored_as.itemsize
        origins = np.repeat(bases[of_unit] + self._shifts * size, self._table["count"])
        return np.asarray(origins + np.arange(len(self)) * size)

    def read_ahead(self, firsts: NDArray[np.int64], length: int) -> None:
        """Asks the system to fetch these runs of rows, so that a cold disk gets many large requests at once."""
        for first, unit in zip(firsts, np.searchsorted(self._starts, firsts, "right") - 1, strict=True):
            will_need(self._map(int(self._segments[unit]), "npy")[first + self._shifts[unit] :][:length])

    def _gather(self, suffix: str, indexes: NDArray[np.int64], out: NDArray[Any]) -> NDArray[Any]:
        for segment, places, rows in self._by_segment(indexes):
            source = self._map(segment, suffix)
            if len(places) and places[-1] - places[0] == len(places) - 1 and source.flags.aligned:
                np.take(source, rows, 0, out[places[0] : places[-1] + 1], mode="clip")  # "raise" would buffer
            else:
                out[places] = source[rows]
        return out

    def _by_segment(self, indexes: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.int64], NDArray[np.int64]]]:
        unit = np.searchsorted(self._starts, indexes, "right") - 1
        segments, rows = self._segments[unit], indexes + self._shifts[unit]
        order = np.argsort(segments, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(segments[order])) + 1) if len(order) else ():
            yield int(segments[places[0]]), places, rows[places]

    def _map(self, segment: int, suffix: str) -> NDArray[Any]:
        with self._lock:
            if (segment, suffix) not in self._maps:
                self._maps[segment, suffix] = self._open(segment, suffix)
                if len(self._maps) > MAX_MAPPED_FILES:
                    self._maps.popitem(last=False)
            self._maps.move_to_end((segment, suffix))
            return self._maps[segment, suffix]

    def _open(self, segment: int, suffix: str) -> NDArray[Any]:
        manifest = self._artifact.manifest
        path = self._external or self._artifact.checked(
            manifest.collections[""]["segments"][segment]["files"][suffix], deep=False
        )
        with path.open("rb") as file:
            if self._external:
                shape: tuple[int, ...] = (manifest.external["rows"], self.width)
                dtype, offset = self._stored_as, manifest.external["offset"]
            else:
                (shape, _, dtype), offset = read_npy_header(file), file.tell()
            return map_array(file, shape, dtype, offset)


def row_addresses(rows: Activations) -> NDArray[np.int64] | None:
    """A function, so that raw addresses are no part of the public class."""
    return rows._addresses


def confirm_unchanged(rows: Activations) -> None:
    """A mapping shows whatever is written to an imported file, so each read first looks at its size and times."""
    if rows._external:
        try:
            now = stamp(rows._external.stat())
        except (FileNotFoundError, NotADirectoryError):
            now = None
        if now != rows._external_stamp:
            _external_file(rows._artifact)
            rows._external_stamp = now


def _external_file(artifact: Artifact) -> Path:
    external = artifact.manifest.external
    path = resolve_path(project_root_of(artifact.folder), external["path"])
    if not path.is_file():
        raise StoreError(f"{artifact.manifest.key} is mapped from {path}, which is gone. Restore that file.")
    now = stamp(path.stat())
    if now != external["stamp"] and (state := (path, external["digest"], *now)) not in _confirmed:
        if digest_file(path) != external["digest"]:
            raise StoreError(f"{path} has changed since {artifact.manifest.key} was built. Materialize '*' again.")
        _confirmed.add(state)
    return path


def open_activations(path: str | os.PathLike[str], split: str = "train") -> Activations:
    """Opens `<store>/memmaps/<set>/<site>`. The split `all` has the rows in the order that `encode` writes them."""
    if split != "all":
        units.split_number(split)
    return Activations(Artifact(path), None if split == "all" else split)
