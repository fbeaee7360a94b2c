"""What each file gave, kept so that the next build need not read it again."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.datasets.decoder import BadFileError, Notes, Piece, ReadFault
from sae_pipeline.engine.store import durable, units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.listing import read_lines, write_lines

OCCURRENCE = np.dtype([("id", units.ID), ("starts_document", "?"), ("turn", "<i8"), ("record", "<i8")])
"""`turn` is its place in the order in which a cap takes its file's units."""
OCCURRENCES = "occurrences.npy"
READINGS = "readings.jsonl"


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
    places: list[tuple[int, int]] = field(default_factory=list)
    """While a cap reads it out of order: each occurrence's part, and its number in that."""

    def __len__(self) -> int:
        return len(self.occurrences) // OCCURRENCE.itemsize

    def add(self, piece: Piece, turn: int = 0) -> None:
        if piece.label is not None and self.labels is None:
            self.labels = [None] * len(self)
        if self.labels is not None:
            self.labels.append(piece.label)
        self.occurrences += piece.unit + bytes([piece.starts_document]) + turn.to_bytes(8, "little")
        self.occurrences += piece.record.to_bytes(8, "little", signed=True)

    def set_turns(self, turns: NDArray[np.int64]) -> None:
        np.frombuffer(self.occurrences, OCCURRENCE)["turn"] = turns

    def put_in_file_order(self) -> None:
        """After a cap's reading. A piece whose neighbour before it was not read starts a document."""
        order = sorted(range(len(self)), key=self.places.__getitem__)
        table = np.frombuffer(self.occurrences, OCCURRENCE)[order]
        read = set(self.places)
        table["starts_document"] |= np.array([(part, at - 1) not in read for part, at in sorted(read)], bool)
        self.occurrences = bytearray(table.tobytes())
        self.places = []
        self.labels = self.labels and [self.labels[at] for at in order]

    def ids(self) -> list[bytes]:
        packed = bytes(self.occurrences)
        return [packed[at : at + 16] for at in range(0, len(packed), OCCURRENCE.itemsize)]

    def keep(self, kept: list[bool]) -> None:
        self.occurrences = bytearray(np.frombuffer(self.occurrences, OCCURRENCE)[np.array(kept, bool)].tobytes())
        self.labels = self.labels and [label for label, stays in zip(self.labels, kept, strict=True) if stays]

    def fail(self, error: BadFileError) -> None:
        self.error = str(error)
        self.try_again = isinstance(error, ReadFault)


def earlier_readings(previous: Artifact) -> Iterator[Reading]:
    packed = bytearray(np.load(previous.folder / OCCURRENCES).tobytes())
    start = 0
    for content, count, warning, error, *more in read_lines(previous.folder / READINGS):
        notes, labels = (Notes(*more[0]), more[1]) if more else (Notes(warning), None)
        end = start + count * OCCURRENCE.itemsize
        own = packed[start:end]
        start = end
        if content:
            yield Reading(content, own, notes, error, labels=labels)


def write_readings(folder: Path, readings: list[Reading], occurrences: units.Table) -> None:
    def line(reading: Reading) -> list[object]:
        more = [dataclasses.astuple(reading.notes), reading.labels] if reading.notes.records else []
        return [reading.content, len(reading), reading.notes.warning, reading.error, *more]

    durable.write_array(folder / OCCURRENCES, occurrences)
    write_lines(folder / READINGS, map(line, readings))
