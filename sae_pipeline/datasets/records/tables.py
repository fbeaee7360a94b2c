"""Parquet and Arrow, a few rows at a time."""

import json
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from pyarrow import ipc, parquet

from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.records.record import Fields, Record
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES, TOO_LONG, check_expansion, opened
from sae_pipeline.engine.files.raw_file import RawFile

_ROWS = 256


def table_records(file: RawFile, fields: Fields, notes: Notes) -> Iterator[Record]:
    is_parquet = file.form == ".parquet"
    size = 0
    with opened(file, f"it is not valid {'Parquet' if is_parquet else 'Arrow'}") as stream:
        for batch, classes in (_parquet if is_parquet else _arrow)(stream, fields, notes):
            size = size + batch.nbytes
            check_expansion(size, file.listed.size)
            schema = batch.schema
            field = fields.pick(schema.names) or ""
            for row, row_size in _rows(batch):
                number = notes.count_record()
                if isinstance(row, str):
                    notes.reject(f"row {number + 1} {row}", row_size)
                else:
                    yield Record(f"row {number + 1}", row_size, row, field, number, classes, schema)


def _rows(batch: Any) -> Iterator[tuple[dict[str, Any] | str, int]]:
    """Each row or what is wrong with it, and about its size. A batch with a bad row is halved until that is alone."""
    count = len(batch)
    size = batch.nbytes
    try:
        rows = batch.to_pylist() if size <= MAX_RECORD_BYTES else TOO_LONG
    except UnicodeError:
        rows = "has broken bytes"
    if not isinstance(rows, str):
        yield from ((row, size // count) for row in rows)
    elif count == 1:
        yield rows, size
    else:
        yield from _rows(batch[: count // 2])
        yield from _rows(batch[count // 2 :])


def _columns(
    schema: Any, fields: Fields, notes: Notes, first_row: Callable[[], Any]
) -> tuple[list[str], dict[str, list[str]]]:
    """The columns to read, and the names that Hugging Face's `datasets` gives to numbered classes."""
    field = fields.pick(schema.names)
    if field is None:
        notes.lacks_field = True
        rows = first_row()
        if rows:
            samples = rows.slice(0, 1).to_pylist()[0]
        else:
            samples = dict.fromkeys(schema.names)
        raise BadFileError(f"it {fields.lack('column', samples)}")
    columns = [name for name in schema.names if name == field or name in fields.extra or fields.takes_all]
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    described = {name: features[name] for name in columns if isinstance(features.get(name), dict)}
    return columns, {name: feature["names"] for name, feature in described.items() if feature.get("names")}


def _parquet(stream: BinaryIO, fields: Fields, notes: Notes) -> Iterator[tuple[Any, dict[str, list[str]]]]:
    file = parquet.ParquetFile(stream, buffer_size=1 << 18, pre_buffer=False)
    columns, classes = _columns(file.schema_arrow, fields, notes, lambda: next(file.iter_batches(1), None))
    notes.next_record = sum(file.metadata.row_group(number).num_rows for number in range(notes.place))
    for number in range(notes.place, file.num_row_groups):
        notes.place = number
        group = file.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        own = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns]
        size = sum(chunk.total_uncompressed_size for chunk in own)
        check_expansion(size, sum(chunk.total_compressed_size for chunk in own))
        # About 4 MB at a time. Few rows where the group is large, since every row may repeat one huge value.
        rows = max(min(_ROWS, (4 << 20) * group.num_rows // (size + 1), max((1 << 30) // (size + 1), 16)), 1)
        for batch in file.iter_batches(rows, [number], columns, use_threads=False):
            yield batch.select(columns), classes


def _arrow(stream: Any, fields: Fields, notes: Notes) -> Iterator[tuple[Any, dict[str, list[str]]]]:
    """`save_to_disk` writes a stream of batches, and Feather the same between a mark and an index."""
    start = stream.peek(6) if hasattr(stream, "peek") else stream.getvalue()
    stream.read(8 if start.startswith(b"ARROW1") else 0)
    reader = ipc.open_stream(stream)
    columns, classes = _columns(reader.schema, fields, notes, lambda: next(iter(reader), None))
    for batch in reader:
        for first in range(0, len(batch), _ROWS):
            yield batch.select(columns).slice(first, _ROWS), classes
