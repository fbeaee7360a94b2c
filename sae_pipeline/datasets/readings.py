"""What each file gave, kept so that the next build need not read it again."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sae_pipeline.datasets.decoder import BadFileError, Notes, ReadFault
from sae_pipeline.store import durable, units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.listing import read_lines, write_lines

OCCURRENCE = np.dtype([("id", units.ID), ("starts_document", "?")])
OCCURRENCES, READINGS = "occurrences.npy", "readings.jsonl"


@dataclass(slots=True)
class Reading:
    content: str
    """The file's digest and format. Empty if the reading is of no use to another build."""
    occurrences: bytearray = field(default_factory=bytearray)
    """Its units in order, packed as `OCCURRENCE`."""
    notes: Notes = field(default_factory=Notes)
    error: str = ""
    try_again: bool = False
    """The error was the machine's."""
    labels: list[str | None] | None = None
    """One per occurrence, where records have their own."""
    is_opened: bool = True

    def __len__(self) -> int:
        return len(self.occurrences) // OCCURRENCE.itemsize

    def ids(self) -> list[bytes]:
        packed = bytes(self.occurrences)
        return [packed[at : at + 16] for at in range(0, len(packed), OCCURRENCE.itemsize)]

    def keep(self, kept: list[bool]) -> None:
        self.occurrences = bytearray(np.frombuffer(self.occurrences, OCCURRENCE)[np.array(kept, bool)].tobytes())
        self.labels = self.labels and [label for label, stays in zip(self.labels, kept, strict=True) if stays]

    def fail(self, error: BadFileError) -> None:
        self.error, self.try_again = str(error), isinstance(error, ReadFault)


def earlier_readings(previous: Artifact) -> Iterator[Reading]:
    packed, start = bytearray(np.load(previous.folder / OCCURRENCES).tobytes()), 0
    for content, count, warning, error, *more in read_lines(previous.folder / READINGS):
        notes, labels = (Notes(*more[0]), more[1]) if more else (Notes(warning), None)
        own = packed[start : (start := start + count * OCCURRENCE.itemsize)]
        if content:
            yield Reading(content, own, notes, error, labels=labels)


def write_readings(folder: Path, readings: list[Reading], occurrences: units.Table) -> None:
    def line(reading: Reading) -> list[object]:
        more = [dataclasses.astuple(reading.notes), reading.labels] if reading.notes.records else []
        return [reading.content, len(reading), reading.notes.warning, reading.error, *more]

    durable.write_array(folder / OCCURRENCES, occurrences)
    write_lines(folder / READINGS, map(line, readings))
