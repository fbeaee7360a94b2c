"""Turning listed files into units, reading only files and computing only units that are new."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.documents import container
from sae_pipeline.datasets.maker import BadFileError, Maker, Piece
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


def earlier_readings(previous: Artifact) -> Iterator[Reading]:
    packed, start = np.load(previous.folder / OCCURRENCES).tobytes(), 0
    for content, count, warning, error in read_lines(previous.folder / READINGS):
        yield Reading(content, packed[start : (start := start + count * OCCURRENCE.itemsize)], warning, error)


class Ingest:
    def __init__(
        self, maker: Maker, collection: Collection[list[Item]], val_fraction: float, known: dict[str, Reading]
    ) -> None:
        self._maker, self._collection, self._val_fraction, self._known = maker, collection, val_fraction, known
        self._present = set(map(units.whole_id, collection.available()["id"]))
        self._waiting: list[tuple[Piece, bool]] = []
        self.computed = 0
        self.failures: dict[bytes, str] = {}
        """Why a unit gave no items. The reason is empty for text without a single token."""

    def read(self, file: ListedFile, roots: dict[str, Path], progress: Progress) -> Reading:
        content = file.digest + container(file.path)
        known = self._known.get(content)
        if file.error or (known and self._present.issuperset(_ids(known.occurrences))):
            progress.advance(file.size)
            return known if known and not file.error else Reading(content, b"", error=file.error)
        path, warnings, occurrences, error, left = file.locate(roots), [""], bytearray(), "", file.size
        try:
            for piece in self._maker.pieces(file, path, warnings):
                occurrences += piece.unit + bytes([piece.starts_document])
                self._take(piece, file.root == "val_path")
                progress.advance(min(piece.size, left))
                left = max(left - piece.size, 0)
        except BadFileError as bad:
            occurrences, error = bytearray(), str(bad)
        progress.advance(left)
        file.confirm(path)
        return Reading(content, bytes(occurrences), warnings[-1], error)

    def _take(self, piece: Piece, held_out: bool) -> None:
        if piece.unit not in self._present:
            self._present.add(piece.unit)
            self._waiting.append((piece, held_out))
        if len(self._waiting) >= self._maker.batch_pieces:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        draws = units.draws(np.array([piece.unit for piece, _ in waiting], units.ID))
        made = self._maker.make([piece.content for piece, _ in waiting])
        for (piece, held_out), draw, items in zip(waiting, draws, made, strict=True):
            if isinstance(items, BadFileError) or not items:
                self.failures[piece.unit] = str(items or "")
            else:
                self._collection.sink.add(piece.unit, int(held_out or draw < self._val_fraction), items)
                self.computed += len(items)

    def settle(self, reading: Reading) -> Reading:
        """Takes out units that turned out to give nothing. Call it after `flush`."""
        ids = _ids(reading.occurrences)
        if self.failures.keys().isdisjoint(ids):
            return reading
        kept = np.frombuffer(reading.occurrences, OCCURRENCE)[[unit not in self.failures for unit in ids]]
        return reading._replace(occurrences=kept.tobytes(), error=max(self.failures.get(unit, "") for unit in ids))


def _ids(occurrences: bytes) -> list[bytes]:
    return [occurrences[at : at + 16] for at in range(0, len(occurrences), OCCURRENCE.itemsize)]
