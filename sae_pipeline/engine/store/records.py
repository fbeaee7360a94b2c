"""Which records each unit stands for. A unit is stored once, however many records hold it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_bytes, fingerprint
from sae_pipeline.engine.store.listing import read_lines, write_lines
from sae_pipeline.engine.store.manifest import check_format
from sae_pipeline.engine.store.units import Table

FORMAT = 1
TABLE = "records.npy"
FILES = "record_files.jsonl"

ENTRY = np.dtype([("unit", "<i8"), ("file", "<i4"), ("record", "<i8")])
WHOLE_FILE = -1
"""The record of a file that is one document. Lower numbers tell records apart whose place in the file is unknown."""


class RecordPlace(NamedTuple):
    path: str
    record: int | None


class RecordIndex:
    """One entry for each time that a unit was read, in the order of the files and of their records."""

    def __init__(self, table: Table, files: Sequence[Sequence[str]]) -> None:
        self.table = table
        self.files = files
        """The root and the path of each."""

    @classmethod
    def read(cls, artifact: Artifact) -> Self | None:
        """None for imported rows, and for an asset of a release that kept no records."""
        if TABLE not in artifact.manifest.files:
            return None
        header, *files = read_lines(artifact.checked(FILES))
        check_format(header["format"], FORMAT, artifact.folder / FILES)
        return cls(np.load(artifact.checked(TABLE)), files)

    def write(self, folder: Path) -> str:
        """Keeps only the files in use. Returns the digest of what it wrote."""
        used, renumbered = np.unique(self.table["file"], return_inverse=True)
        table = self.table.copy()
        table["file"] = renumbered
        files = [list(self.files[number]) for number in used.tolist()]
        durable.write_array(folder / TABLE, table)
        write_lines(folder / FILES, [{"format": FORMAT}, *files])
        return fingerprint(digest_bytes(table.tobytes()), files)

    def only(self, units: NDArray[np.int64]) -> "RecordIndex":
        """For these units, which are sorted, and are numbered anew from 0."""
        table = self.table[np.isin(self.table["unit"], units)]
        table["unit"] = np.searchsorted(units, table["unit"])
        return RecordIndex(table, self.files)

    @cached_property
    def opens_record(self) -> NDArray[np.bool_]:
        """By entry: whether it is the first of its record, or of a file that is one document."""
        return np.concatenate([[True], (np.diff(self.table["file"]) != 0) | (np.diff(self.table["record"]) != 0)])

    @cached_property
    def _by_unit(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        order = np.argsort(self.table["unit"], kind="stable")
        return self.table["unit"][order], order

    def places(self, unit: int) -> list[RecordPlace]:
        units, order = self._by_unit
        entries = self.table[order[units.searchsorted(unit) : units.searchsorted(unit, "right")]]
        distinct = dict.fromkeys((file, record) for _, file, record in entries.tolist())
        return [RecordPlace(self.files[file][1], record if record >= 0 else None) for file, record in distinct]
