"""Reading published rows by index."""

import math
import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.activations.storage.rows import STORED_AS, read_npy_header, to_tensor
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.activations.storage.stream import Stream
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_file, stamp
from sae_pipeline.engine.store.origins import Origin, Origins
from sae_pipeline.engine.store.segments import load_table
from sae_pipeline.engine.store.store import project_root_of
from sae_pipeline.errors import StoreError
from sae_pipeline.models.provenance import IMPORTED

MAX_MAPPED_FILES = 1024
_confirmed: set[tuple[Any, ...]] = set()


class Activations:
    """One split's rows, or with `split=None` all of them. It keeps reading the version that it opened."""

    def __init__(self, artifact: Artifact, split: str | None) -> None:
        self._artifact = artifact.expect("memmaps")
        self._split = split
        self._details = MemmapDetails.of(artifact)
        self.width = self._details.width
        self._stored_as = np.dtype(STORED_AS[self._details.dtype])
        table = load_table(artifact)
        self._units = np.flatnonzero(table["split"] == units.split_number(split) if split else table["count"])
        self._index(table[self._units])
        self._origins = Origins(artifact)
        self.stream = Stream.read(self._details.stream, artifact.folder)
        """Set where the stored training rows are only a sample."""
        self._external = _external_file(artifact) if artifact.manifest.external else None
        self._external_stamp = artifact.manifest.external.get("stamp")
        self._maps: OrderedDict[tuple[int, str], NDArray[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def _index(self, table: units.Table) -> None:
        self._table = table
        self._starts = units.starts(table["count"])
        self._segments = table["segment"].copy()
        self._shifts = table["offset"] - self._starts[:-1]

    def _only(self, chosen: NDArray[np.bool_]) -> "Activations":
        part = Activations(self._artifact, self._split)
        part._units = self._units[chosen]
        part._index(self._table[chosen])
        return part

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
        return Stats(mean, variance, int(count[0]), self._details.normalized)

    def __getitem__(self, index: Any) -> Tensor:
        """Raw rows as float32, for an integer, a slice or a list of indexes."""
        indexes = self._indexes(index)
        return to_tensor(self.gather(indexes.ravel())).float().reshape(*indexes.shape, self.width)

    def origin(self, index: int) -> Origin:
        (unit,), ((item, position, timestep),) = self.places(self._indexes([operator.index(index)]))
        number = int(self._units[unit])
        origin = self._origins.of(number, int(self._origins.table["item"][number]) + int(item))
        return origin._replace(
            position=int(position),
            timestep=None if timestep < 0 else int(timestep),
            label=None if self._details.source["kind"] == IMPORTED else origin.label,
        )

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
        self._confirm_unchanged()
        return self._gather("npy", indexes, out)

    @property
    def unit_table(self) -> units.Table:
        return self._table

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

    def read_ahead(self, firsts: NDArray[np.int64], length: int) -> None:
        """Asks the system to fetch these runs of rows, so that a cold disk gets many large requests at once."""
        row_bytes = self.width * self._stored_as.itemsize
        for segment, _, rows in self._by_segment(firsts) if hasattr(os, "posix_fadvise") else ():
            with suppress(OSError, StoreError), self._path(segment, "npy").open("rb") as file:  # it is only advice
                offset = self._layout(file)[2]
                for row in rows.tolist():
                    os.posix_fadvise(
                        file.fileno(), offset + row * row_bytes, length * row_bytes, os.POSIX_FADV_WILLNEED
                    )

    def _gather(self, suffix: str, indexes: NDArray[np.int64], out: NDArray[Any]) -> NDArray[Any]:
        for segment, places, rows in self._by_segment(indexes):
            stored = self._map(segment, suffix)
            if len(places) and places[-1] - places[0] == len(places) - 1 and stored.flags.aligned:
                np.take(stored, rows, 0, out[places[0] : places[-1] + 1], mode="clip")  # "raise" would buffer
            else:
                out[places] = stored[rows]
        return out

    def _by_segment(self, indexes: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.int64], NDArray[np.int64]]]:
        unit = np.searchsorted(self._starts, indexes, "right") - 1
        segments = self._segments[unit]
        rows = indexes + self._shifts[unit]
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
        """Through Arrow, whose mappings outlive their descriptor. Python's keep one open each."""
        with self._path(segment, suffix).open("rb") as file, pyarrow.memory_map(os.fsencode(file.name)) as mapped:
            shape, dtype, offset = self._layout(file)
            return np.frombuffer(mapped.read_buffer(), dtype, math.prod(shape), offset).reshape(shape)

    def _path(self, segment: int, suffix: str) -> Path:
        if self._external:
            return self._external
        files = self._artifact.manifest.collections[""]["segments"][segment]["files"]
        return self._artifact.checked(files[suffix], deep=False)

    def _layout(self, file: BinaryIO) -> tuple[tuple[int, ...], np.dtype[Any], int]:
        """The array's shape, its type and where it starts."""
        external = self._artifact.manifest.external
        if external:
            return (external["rows"], self.width), self._stored_as, external["offset"]
        shape, _, dtype = read_npy_header(file)
        return shape, dtype, file.tell()

    def _confirm_unchanged(self) -> None:
        """A mapping shows whatever is written to an imported file, so each read first looks at its size and times."""
        if self._external:
            try:
                now = stamp(self._external.stat())
            except (FileNotFoundError, NotADirectoryError):
                now = None
            if now != self._external_stamp:
                _external_file(self._artifact)
                self._external_stamp = now


def divided(rows: Activations, are_chosen: Callable[[units.Ids], NDArray[np.bool_]]) -> tuple[Activations, Activations]:
    """The units whose ids are chosen, and the others."""
    chosen = are_chosen(rows._table["id"])
    return rows._only(chosen), rows._only(~chosen)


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
