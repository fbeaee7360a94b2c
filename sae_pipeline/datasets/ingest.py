"""Turning listed files into units, reading only files and computing only units that are new."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Piece, ReadFault, bad_file
from sae_pipeline.datasets.text.documents import container
from sae_pipeline.runtime import Progress
from sae_pipeline.store import units
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.listing import ListedFile, read_lines
from sae_pipeline.store.segments import Collection

OCCURRENCE = np.dtype([("id", units.ID), ("starts_document", "?")])
OCCURRENCES, READINGS = "occurrences.npy", "readings.jsonl"


class Reading(NamedTuple):
    """What one file's content gave."""

    content: str
    occurrences: bytes
    """Its units in order, packed as `OCCURRENCE`."""
    warning: str = ""
    error: str = ""
    try_again: bool = False
    """The error was the machine's."""


def earlier_readings(previous: Artifact) -> Iterator[Reading]:
    packed, start = np.load(previous.folder / OCCURRENCES).tobytes(), 0
    for content, count, warning, error in read_lines(previous.folder / READINGS):
        yield Reading(content, packed[start : (start := start + count * OCCURRENCE.itemsize)], warning, error)


class Ingest:
    def __init__(
        self, decoder: Decoder, collection: Collection[list[Item]], val_fraction: float, known: dict[str, Reading]
    ) -> None:
        self._decoder, self._collection, self._val_fraction, self._known = decoder, collection, val_fraction, known
        self._present = set(map(units.whole_id, collection.available()["id"]))
        self._waiting: list[tuple[Piece, bool]] = []
        self.computed = 0
        self.failures: dict[bytes, BadFileError | None] = {}
        """Why a unit gave no items. None for text without a single token."""

    def read(self, file: ListedFile, roots: dict[str, Path], progress: Progress) -> Reading:
        content = file.digest + container(file.path)
        known = self._known.get(content)
        if file.error or (known and not known.error and self._present.issuperset(_ids(known.occurrences))):
            progress.advance(file.size)
            return known if known and not file.error else Reading(content, b"", error=file.error)
        path, warnings, occurrences, left = file.locate(roots), [""], bytearray(), file.size
        error = None
        try:
            for piece in self._decoder.pieces(file, path, warnings):
                occurrences += piece.unit + bytes([piece.starts_document])
                self._take(piece, file.root == "val_path")
                progress.advance(min(piece.size, left))
                left = max(left - piece.size, 0)
        except BadFileError as bad:
            error = bad
        progress.advance(left)
        try:
            file.confirm(path)
        except OSError as fault:
            error = bad_file(fault)
        return _failed(content, error) if error else Reading(content, bytes(occurrences), warnings[-1])

    def _take(self, piece: Piece, held_out: bool) -> None:
        if piece.unit not in self._present:
            self._present.add(piece.unit)
            self._waiting.append((piece, held_out))
        if len(self._waiting) >= self._decoder.batch_pieces:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        draws = units.draws(np.array([piece.unit for piece, _ in waiting], units.ID))
        made = self._decoder.make([piece.content for piece, _ in waiting])
        for (piece, held_out), draw, items in zip(waiting, draws, made, strict=True):
            if isinstance(items, BadFileError) or not items:
                self.failures[piece.unit] = items if isinstance(items, BadFileError) else None
            else:
                self._collection.sink.add(piece.unit, int(held_out or draw < self._val_fraction), items)
                self.computed += len(items)

    def settle(self, reading: Reading) -> Reading:
        """Takes out units that turned out to give nothing. Call it after `flush`."""
        ids = _ids(reading.occurrences)
        if self.failures.keys().isdisjoint(ids):
            return reading
        kept = np.frombuffer(reading.occurrences, OCCURRENCE)[[unit not in self.failures for unit in ids]]
        error = next(filter(None, map(self.failures.get, ids)), None)
        return _failed(reading.content, error) if error else reading._replace(occurrences=kept.tobytes())


def _failed(content: str, error: BadFileError) -> Reading:
    return Reading(content, b"", error=str(error), try_again=isinstance(error, ReadFault))


def _ids(occurrences: bytes) -> list[bytes]:
    return [occurrences[at : at + 16] for at in range(0, len(occurrences), OCCURRENCE.itemsize)]
