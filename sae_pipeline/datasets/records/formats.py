"""The reader of each format."""

from collections.abc import Iterator

from sae_pipeline.config import suffixes
from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.records.encodings import text_blocks
from sae_pipeline.datasets.records.json_files import json_records
from sae_pipeline.datasets.records.record import Fields, Record
from sae_pipeline.datasets.records.sheets import sheet_records
from sae_pipeline.datasets.records.streams import opened
from sae_pipeline.datasets.records.tables import table_records
from sae_pipeline.engine.files.raw_file import RawFile


def plain_text(file: RawFile, encoding: str | None, notes: Notes) -> Iterator[str]:
    with opened(file) as stream:
        yield from text_blocks(stream, encoding, notes)


def records(file: RawFile, fields: Fields, encoding: str | None, notes: Notes) -> Iterator[Record]:
    """Those that cannot be read go to `notes`. The caller accepts or rejects each of the others."""
    if file.form in suffixes.TABLES:
        yield from table_records(file, fields, notes)
        return
    if file.form not in (*suffixes.JSON, *suffixes.SHEETS):
        raise BadFileError(
            "its name does not end in .jsonl, .json, .csv, .tsv, .parquet or .arrow; unpack or rename it"
        )
    with opened(file) as stream:
        blocks = text_blocks(stream, encoding, notes, "surrogateescape")
        if file.form in suffixes.JSON:
            yield from json_records(blocks, fields, notes)
        else:
            yield from sheet_records(blocks, fields, notes, "\t" if file.form == ".tsv" else ",")
