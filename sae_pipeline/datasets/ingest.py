"""Turning listed files into units, reading only files and computing only units that are new."""

from array import array
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from sae_pipeline.config.suffixes import RECORDS
from sae_pipeline.datasets.chunks import Item, unit_sizes
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Piece, bad_file
from sae_pipeline.datasets.modality import Modality
from sae_pipeline.datasets.readings import Reading
from sae_pipeline.datasets.splits import Splits
from sae_pipeline.datasets.spreading import Spreading
from sae_pipeline.datasets.written import TextKeeper
from sae_pipeline.engine.files.raw_file import RawFile, RawFolder
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.listing import ListedFile
from sae_pipeline.engine.store.segments import Collection


class Ingest:
    def __init__(
        self,
        decoder: Decoder,
        modality: Modality,
        collection: Collection[list[Item]],
        splits: Splits,
        texts: TextKeeper | None,
    ) -> None:
        self._decoder = decoder
        self.modality = modality
        self.collection = collection
        self.splits = splits
        self.texts = texts
        self.sizes: dict[bytes, int] = {}
        """Of each stored unit, what it counts towards a cap."""
        for segment in collection.segments():
            sizes = unit_sizes(segment.paths["bin"], segment.table, modality.sizes)
            self.sizes.update(zip(map(units.whole_id, segment.table["id"]), sizes.tolist(), strict=True))
        self._waiting: dict[bytes, tuple[Piece, bool]] = {}
        self._waiting_bytes = 0
        self.failures: dict[bytes, BadFileError | None] = {}
        """Why a unit gave no items. None for text without a single token."""

    def read_all(
        self, folder: RawFolder, listing: Iterable[ListedFile], known: dict[str, Reading], progress: Progress
    ) -> Generator[Reading, None, None]:
        def reusable(file: RawFile) -> Reading | None:
            earlier = known.get(content_of(file))
            is_sound = earlier is not None and not earlier.error and not file.listed.error
            if is_sound and earlier is not None and all(map(self._is_stored, earlier.ids())):
                return earlier
            return None

        for file in folder.fetched(listing, lambda file: reusable(file) is None):
            left = file.listed.size
            reading = reusable(file)
            if reading is None:
                reading = Reading(content_of(file), error=file.listed.error)
                for piece in self.pieces(file, reading) if not reading.error else ():
                    self.take(piece, self.splits.is_held_out(file.listed))
                    done = 0 if file.compression or file.form == ".parquet" else min(piece.size, left)
                    progress.advance(done)
                    left -= done
                if reading.error:
                    reading.keep([False] * len(reading))
            progress.advance(left)
            yield reading

    def _is_stored(self, unit: bytes) -> bool:
        return bool(self.sizes.get(unit)) and (self.texts is None or self.texts.has(unit))

    def pieces(self, file: RawFile, reading: Reading) -> Iterator[Piece]:
        """All of them, in the file's order. Fills in the reading as it goes."""
        with _noting_faults(file, reading):
            spreading = Spreading.of(file)
            parts = array("q")
            for piece in self._decoder.pieces(file, reading.notes):
                parts.append(spreading.part_at(reading.notes))
                reading.add(piece)
                yield piece
            if len(parts) > 1:
                reading.set_turns(spreading.turns(np.array(parts)))

    def spread_pieces(self, file: RawFile, reading: Reading) -> Generator[Piece, None, None]:
        """In the order in which a cap takes them. It may be closed early."""
        with _noting_faults(file, reading), closing(Spreading.of(file).pieces(self._decoder, reading.notes)) as pieces:
            for place, piece in pieces:
                reading.add(piece, len(reading))
                reading.places.append(place)
                yield piece

    def take(self, piece: Piece, held_out: bool) -> None:
        if self.texts:
            self.texts.add(piece.unit, int(held_out or units.draw(piece.unit) < self.splits.fraction), piece.content)
        if piece.unit not in self.sizes and piece.unit not in self._waiting and piece.unit not in self.failures:
            self._waiting[piece.unit] = piece, held_out
            self._waiting_bytes += piece.size
        if len(self._waiting) >= self._decoder.batch_pieces or self._waiting_bytes >= self._decoder.batch_bytes:
            self.flush()

    def flush(self) -> None:
        waiting = list(self._waiting.values())
        self._waiting = {}
        self._waiting_bytes = 0
        if not waiting:
            return
        draws = units.draws(np.array([piece.unit for piece, _ in waiting], units.ID))
        made = self._decoder.make([piece.content for piece, _ in waiting])
        for (piece, held_out), draw, items in zip(waiting, draws, made, strict=True):
            if isinstance(items, BadFileError) or not items:
                self.failures[piece.unit] = items if isinstance(items, BadFileError) else None
            else:
                self.add(piece.unit, int(held_out or draw < self.splits.fraction), items)

    def add(self, unit: bytes, split: int, items: list[Item]) -> None:
        self.collection.sink.add(unit, split, items)
        self.sizes[unit] = sum(map(self.modality.length, items)) or len(items)

    def settle(self, reading: Reading) -> None:
        """Takes out units that turned out to give nothing. Call it after `flush`."""
        notes = reading.notes
        ids = reading.ids() if self.failures else []
        if not self.failures.keys().isdisjoint(ids):
            for error in filter(None, map(self.failures.get, ids)):
                if notes.records:
                    size = notes.size // notes.records
                    notes.records = notes.records - 1
                    notes.size = notes.size - size
                    notes.bad_records = notes.bad_records + 1
                    notes.bad_size = notes.bad_size + size
                    notes.reason = notes.reason or str(error)
                else:
                    reading.fail(error)
            reading.keep([unit not in self.failures for unit in ids])
        if notes.bad_records and not notes.records:
            reading.error = reading.error or notes.reason


@contextmanager
def _noting_faults(file: RawFile, reading: Reading) -> Iterator[None]:
    """Also confirms that what was read, all or a part, is the file that was listed."""
    try:
        yield
    except BadFileError as bad:
        reading.fail(bad)
    except GeneratorExit:
        pass
    try:
        file.confirm()
    except OSError as fault:
        reading.fail(bad_file(fault))


def content_of(file: RawFile) -> str:
    """Equal bytes are read differently under another suffix."""
    return file.listed.digest + (file.form if file.form in RECORDS else "") + file.compression
