"""Parquet files that carry the version of their format."""

from bisect import bisect_right
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from sae_pipeline.engine.store.manifest import check_format

FORMAT = 1
_KEY = b"sae_pipeline.format"


def writer(path: Path, schema: pyarrow.Schema) -> parquet.ParquetWriter:
    """Each table that it is given becomes a row group."""
    return parquet.ParquetWriter(path, schema.with_metadata({_KEY: str(FORMAT)}), compression="zstd")


def write(table: pyarrow.Table, path: Path) -> None:
    with writer(path, table.schema) as file:
        file.write_table(table)


def opened(path: Path) -> parquet.ParquetFile:
    file = parquet.ParquetFile(pyarrow.OSFile(bytes(path)))
    check_format(int(file.schema_arrow.metadata[_KEY]), FORMAT, path)
    return file


def read(path: Path, columns: list[str] | None = None) -> pyarrow.Table:
    return opened(path).read(columns)


class Keyed:
    """A file that is sorted by its first column, read one row group at a time."""

    def __init__(self, path: Path) -> None:
        file = opened(path)
        self._file = file
        groups = file.metadata
        self._groups = [number for number in range(groups.num_row_groups) if groups.row_group(number).num_rows]
        self._firsts = [groups.row_group(number).column(0).statistics.min for number in self._groups]
        self._read = lru_cache(32)(self._read_group)

    def _read_group(self, number: int) -> tuple[pyarrow.Table, Any]:
        table = self._file.read_row_group(number, use_threads=False)
        return table, table.column(0).to_numpy()

    def rows(self, key: int) -> pyarrow.Table:
        """All that have this key, which lie in one group."""
        place = bisect_right(self._firsts, key) - 1
        if place < 0:
            return self._file.schema_arrow.empty_table()
        table, keys = self._read(self._groups[place])
        return table[keys.searchsorted(key) : keys.searchsorted(key, "right")]
