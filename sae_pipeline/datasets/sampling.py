"""How much a corpus holds, and how long building it takes, from the starts of a few files."""

import time
from contextlib import closing, suppress
from typing import Any, BinaryIO, cast

import numpy as np

from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.suffixes import RECORDS
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Notes, Piece
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.engine.files.raw_file import RawFile, RawFolder
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.limits import available_cores

_PICKS = 32
_BYTES_READ = 1 << 20
_BYTES_MADE = 2 << 20
_WRITING = 1.25
"""Reading and writing chunks, beside tokenizing or decoding."""


class _SampledFile(RawFile):
    """A file that tells how far it has been read."""

    def __init__(self, file: RawFile) -> None:
        super().__init__(file.listed)
        self.is_remote = file.is_remote
        self._file = file
        self._stream: BinaryIO | None = None

    def __str__(self) -> str:
        return str(self._file)

    def open(self) -> BinaryIO:
        self._stream = self._file.open()
        return self._stream

    def confirm(self) -> None:
        """Nothing is stored under its hash, so it may change meanwhile."""

    def content_hash(self) -> bytes | None:
        return self._file.content_hash()

    def can_seek(self) -> bool:
        return self._file.can_seek()

    def bytes_read(self) -> int:
        if self._stream is None or self._stream.closed:
            return 0
        return self._stream.tell()

    def parquet_rows(self) -> int:
        from pyarrow import parquet

        with self._file.open() as stream:
            return int(parquet.ParquetFile(stream).metadata.num_rows)


def sample_corpus(config: Dataset, scanner: Scanner, tokenizer: Pretrained | None) -> tuple[float, float, float]:
    """The items, tokens and seconds of all of it. Files are picked in proportion to their size."""
    modality = MODALITIES[config.kind]
    listing = [file for file in scanner.found() if file.size]
    if not listing:
        return 0, 0, 0
    decoder = modality.decoder(config, tokenizer, available_cores())
    folder = RawFolder(scanner)
    ends = np.cumsum([file.size for file in listing])
    picks = np.unique(np.searchsorted(ends, (np.arange(_PICKS) + 0.5) / _PICKS * ends[-1]), return_counts=True)
    pieces: list[tuple[Piece, float]] = []  # each with the number of pieces that it stands for
    for number, count in zip(*picks, strict=True):
        file = _SampledFile(folder.file(listing[number]))
        own, read = _start_of(file, decoder, _BYTES_READ * count)
        pieces += [(piece, ends[-1] * count / _PICKS / read) for piece in own]
    step = max(sum(piece.size for piece, _ in pieces) // (_BYTES_MADE * modality.sampled_bytes_multiple), 1)
    decoder.make([piece.content for piece, _ in pieces[:1]])  # loads what it needs
    start = time.perf_counter()
    chosen = pieces[::step]
    made = [each if isinstance(each, list) else [] for each in decoder.make([piece.content for piece, _ in chosen])]
    size = sum(piece.size * weight for piece, weight in pieces)
    seconds = _WRITING * (time.perf_counter() - start) * size / max(sum(piece.size for piece, _ in chosen), 1)
    scale = size / max(sum(piece.size * weight for piece, weight in chosen), 1)
    items = scale * sum(len(own) * weight for own, (_, weight) in zip(made, chosen, strict=True))
    tokens = scale * sum(sum(map(modality.length, own)) * weight for own, (_, weight) in zip(made, chosen, strict=True))
    are_loose = modality.has_pictures and not any(folder.file(file).form in RECORDS for file in listing)
    return len(listing) if are_loose else float(items), float(tokens), float(seconds)


def _start_of(file: _SampledFile, decoder: Decoder, most: int) -> tuple[list[Piece], float]:
    """Its first pieces, and the stored bytes that they stand for."""
    notes = Notes()
    pieces: list[Piece] = []
    read = size = 0
    with suppress(BadFileError), closing(cast(Any, decoder.pieces(file, notes))) as found:
        for piece in found:
            if file.form == ".parquet" and size > 4 * most:
                return pieces, file.listed.size * (notes.records - 1) / file.parquet_rows()
            if file.form not in RECORDS and not file.compression:
                place = size + piece.size
            else:
                place = file.bytes_read()
            if file.form != ".parquet" and place > read >= most:  # all that was read before has become pieces
                return pieces, read
            read = place
            size = size + piece.size
            pieces.append(piece)
    return pieces, file.listed.size
