"""Where each unit came from. Kept apart from the segments, so that a rename computes nothing."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_bytes, digest_file, fingerprint
from sae_pipeline.engine.store.listing import read_lines, write_lines
from sae_pipeline.engine.store.records import RecordIndex, RecordPlace
from sae_pipeline.engine.store.units import Table

ORIGIN = np.dtype([("file", "<i4"), ("item", "<i8")])
"""Per unit: the number of its file, and of its first item."""


class Origin(NamedTuple):
    path: str
    """Relative to the dataset's folder."""
    item: int
    """The index in the dataset's split, whose order is not the files'. For imports, the item or row in the file."""
    position: int | None = None
    """The index in the item's sequence, or row-major in its grid. -1 for a pooled vector."""
    timestep: int | None = None
    label: str | None = None
    """The class that the data gives, or else the first subfolder of `path`."""
    record: int | None = None
    """The record's number in its file, from 0. None for a file that is one document."""
    copies: tuple[RecordPlace, ...] = ()
    """The other records and files that hold the same, which is stored only once."""


Place = str | Sequence[str | None]
"""A path, or a path and a label that does not follow from it."""


def label_of(path: str) -> str | None:
    return path.partition("/")[0] if "/" in path else None


def write_origins(folder: Path, table: Table, paths: Iterable[Place]) -> str:
    """Writes one entry per row of the unit table beside it, keeping only the paths in use. Returns their digest."""
    used, renumbered = np.unique(table["file"], return_inverse=True)
    table = table.copy()
    table["file"] = renumbered
    numbers = set(used.tolist())
    folder.mkdir(parents=True, exist_ok=True)
    durable.write_array(folder / "origins.npy", table)
    write_lines(folder / "paths.jsonl", (path for number, path in enumerate(paths) if number in numbers))
    return fingerprint(digest_bytes(table.tobytes()), digest_file(folder / "paths.jsonl"))


class Origins:
    def __init__(self, artifact: Artifact, collection: str = "") -> None:
        self._artifact = artifact
        self._prefix = f"{collection}/" if collection else ""

    @cached_property
    def table(self) -> Table:
        table: Table = np.load(self._artifact.checked(f"{self._prefix}origins.npy"))
        return table

    @cached_property
    def places(self) -> list[Place]:
        return list(read_lines(self._artifact.checked(f"{self._prefix}paths.jsonl")))

    @cached_property
    def paths(self) -> list[str]:
        return [place if isinstance(place, str) else str(place[0]) for place in self.places]

    @cached_property
    def labels(self) -> list[str | None]:
        return [label_of(place) if isinstance(place, str) else place[1] for place in self.places]

    def label(self, unit: int) -> str | None:
        return self.labels[int(self.table["file"][unit])]

    def path(self, unit: int) -> str:
        return self.paths[int(self.table["file"][unit])]

    @cached_property
    def records(self) -> RecordIndex | None:
        return RecordIndex.read(self._artifact)

    def of(self, unit: int, item: int) -> Origin:
        if self.records is None:
            return Origin(self.path(unit), item, label=self.label(unit))
        first, *copies = self.records.places(unit)
        return Origin(first.path, item, label=self.label(unit), record=first.record, copies=tuple(copies))
