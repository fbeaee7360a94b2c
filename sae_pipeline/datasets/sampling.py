"""How much a corpus holds, and how long building it takes, from the starts of a few files."""

import time
from contextlib import closing, suppress
from typing import Any, cast

import numpy as np

from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.suffixes import RECORDS
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Notes, Piece
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.engine.files.raw_file import RawFile, RawFolder
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.runtime import available_cores

_PICKS, _BYTES_READ, _BYTES_MADE = 32, 1 << 20, 2 << 20
_WRITING = 1.25
"""Reading and writing chunks, beside tokenizing or decoding."""


def sample_corpus(config: Dataset, scanner: Scanner, tokenizer: Pretrained | None) -> tuple[float, float, float]:
    """The items, tokens and seconds of all of it. Files are picked in proportion to their size."""
    modality, listing = MODALITIES[config.kind], [file for file in scanner.found() if file.size]
    if not listing:
        return 0, 0, 0
    decoder, folder = modality.decoder(config, tokenizer, available_cores()), RawFolder(scanner)
    ends = np.cumsum([file.size for file in listing])
    picks = np.unique(np.searchsorted(ends, (np.arange(_PICKS) + 0.5) / _PICKS * ends[-1]), return_counts=True)
    pieces: list[tuple[Piece, float]] = []  # each with the number of pieces that it stands for
    for number, count in zip(*picks, strict=True):
        file = folder.file(listing[number])
        file.confirm = lambda: None  # type: ignore[method-assign]  # nothing is stored under its hash
        own, read = _start_of(file, decoder, _BYTES_READ * count)
        pieces += [(piece, ends[-1] * count / _PICKS / read) for piece in own]
    step = max(sum(piece.size for piece, _ in pieces) // (_BYTES_MADE * modality.sampled_bytes_multiple), 1)
    decoder.make([piece.content for piece, _ in pieces[:1]])  # loads what it needs
    start, chosen = time.perf_counter(), pieces[::step]
    made = [each if isinstance(each, list) else [] for each in decoder.make([piece.content for piece, _ in chosen])]
    size = sum(piece.size * weight for piece, weight in pieces)
    seconds = _WRITING * (time.perf_counter() - start) * size / max(sum(piece.size for piece, _ in chosen), 1)
    scale = size / max(sum(piece.size * weight for piece, weight in chosen), 1)
    items = scale * sum(len(own) * weight for own, (_, weight) in zip(made, chosen, strict=True))
    tokens = scale * sum(sum(map(modality.length, own)) * weight for own, (_, weight) in zip(made, chosen, strict=True))
    are_loose = modality.has_pictures and not any(folder.file(file).form in RECORDS for file in listing)
    return len(listing) if are_loose else float(items), float(tokens), float(seconds)


def _start_of(file: RawFile, decoder: Decoder, most: int) -> tuple[list[Piece], float]:
    """Its first pieces, and the stored bytes that they stand for."""
    streams, plain_open, notes, pieces = list[Any](), file.open, Notes(), list[Piece]()
    read = size = 0
    file.open = lambda: streams.append(plain_open()) or streams[-1]  # type: ignore[method-assign,func-returns-value]
    with suppress(BadFileError), closing(cast(Any, decoder.pieces(file, notes))) as found:
        for piece in found:
            if file.form == ".parquet" and size > 4 * most:
                return pieces, file.listed.size * (notes.records - 1) / _rows_in(plain_open)
            if file.form not in RECORDS and not file.compression:
                place = size + piece.size
            else:
                place = streams[-1].tell() if streams and not streams[-1].closed else 0
            if file.form != ".parquet" and place > read >= most:  # all that was read before has become pieces
                return pieces, read
            read, size = place, size + piece.size
            pieces.append(piece)
    return pieces, file.listed.size


def _rows_in(open_file: Any) -> int:
    from pyarrow import parquet

    with open_file() as stream:
        return int(parquet.ParquetFile(stream).metadata.num_rows)
