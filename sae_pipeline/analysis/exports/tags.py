"""Writing any data's rows, in order, with the features of each."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow

from sae_pipeline.analysis.exports.codes import whole_or_absent
from sae_pipeline.analysis.exports.column_types import SheetColumn, TypedColumn
from sae_pipeline.analysis.features import tables
from sae_pipeline.analysis.inference.attached import Attached
from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.suffixes import RECORDS, SHEETS
from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.entries import entries
from sae_pipeline.datasets.images.decoding import decode
from sae_pipeline.datasets.records.streams import opened
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import DataError

_TEXTS_AT_ONCE = 1024
_PICTURES_AT_ONCE = 64
_MOST_CODES = 1 << 25
_MOST_BAD_SHARE = 0.1
_ADDED = {
    "features": pyarrow.list_(pyarrow.int32()),
    "activations": pyarrow.list_(pyarrow.float32()),
    "labels": pyarrow.list_(pyarrow.string()),
}


class _Row(NamedTuple):
    cells: dict[str, Any]
    content: Any
    """As `Entry` has it."""
    where: str
    schema: Any


def _stated_type(batch: list[_Row], column: str) -> Any:
    """None unless the rows are from tables that agree on it."""
    schemas = {id(row.schema): row.schema for row in batch}.values()
    types = {each.field(column).type if each and column in each.names else None for each in schemas}
    return types.pop() if len(types) == 1 else None


class Tagger:
    """It reads the data once to check it and to find its columns, before any model is loaded."""

    def __init__(self, files: list[RawFile], config: Dataset, runtime: Runtime) -> None:
        self._files = files
        self._config = config
        self._runtime = runtime
        self._size = _PICTURES_AT_ONCE if config.image_sizes() else _TEXTS_AT_ONCE
        self._columns: dict[str, SheetColumn | TypedColumn] = {}
        self.rows = 0
        self.untagged = 0
        """Rows that are empty or cannot be read. They keep their place."""
        are_sheets = all(file.form in SHEETS for file in files)
        for batch in self._batches(self._size, warns=True):
            self.rows += len(batch)
            for name in dict.fromkeys(name for row in batch for name in row.cells):
                column = self._columns.setdefault(name, SheetColumn() if are_sheets else TypedColumn())
                column.see([row.cells.get(name) for row in batch], _stated_type(batch, name))
        if not self.rows:
            raise DataError(f"{files[0]} has no rows. Check the path.")

    def write(self, probe: Attached, target: Path) -> None:
        labels = probe.features.table["label"].to_pylist() if probe.features else [None] * probe.sae.latents
        added = {self._unused_name(name): kind for name, kind in _ADDED.items()}
        schema = pyarrow.schema({name: column.array([]).type for name, column in self._columns.items()} | added)
        progress = Progress(self._runtime.log, "Tagging", self.rows, "rows")
        with whole_or_absent(target) as temporary, tables.writer(temporary, schema) as file:
            for batch in self._batches(max(min(self._size, _MOST_CODES // probe.sae.latents), 1), warns=False):
                own = [column.array([row.cells.get(name) for row in batch]) for name, column in self._columns.items()]
                features, activations = self._features(probe, batch)
                names = [[labels[feature] for feature in each] for each in features]
                file.write_table(pyarrow.table([*own, features, activations, names], schema=schema))
                progress.advance(len(batch))

    def _unused_name(self, name: str) -> str:
        unused = name
        while unused in self._columns:
            unused = f"sae_{unused}"
        if unused != name:
            self._runtime.log.warning(f"The data has a column {name!r}, which is kept. The new one is {unused!r}.")
        return unused

    def _features(self, probe: Attached, batch: list[_Row]) -> tuple[list[list[int]], list[list[float]]]:
        """Of each row, the strongest first."""
        inputs = {at: given for at, row in enumerate(batch) if (given := self._input_of(row)) is not None}
        self.untagged += len(batch) - len(inputs)
        features: list[list[int]] = [[] for _ in batch]
        activations: list[list[float]] = [[] for _ in batch]
        largest = probe.largest_codes(list(inputs.values())).cpu().unbind() if inputs else ()
        for at, codes in zip(inputs, largest, strict=True):
            firing = codes.nonzero()[:, 0]
            values, order = codes[firing].sort(descending=True, stable=True)
            features[at] = firing[order].tolist()
            activations[at] = values.tolist()
        return features, activations

    def _input_of(self, row: _Row) -> Any:
        try:
            if isinstance(row.content, RawFile):
                with opened(row.content) as stream:
                    return decode(io.BytesIO(stream.read()))
            return decode(io.BytesIO(row.content)) if isinstance(row.content, bytes) else row.content
        except BadFileError as error:
            self._runtime.log.warning(f"{row.where}: {error}. Its row has no features.")
            return None

    def _batches(self, size: int, *, warns: bool) -> Iterator[list[_Row]]:
        rows = (row for file in self._files for row in self._rows(file, warns))
        while batch := list(itertools.islice(rows, size)):
            yield batch

    def _rows(self, file: RawFile, warns: bool) -> Iterator[_Row]:
        """One for every record, also for one that cannot be read."""
        is_one_table = len(self._files) == 1 and file.form in RECORDS
        path = file.listed.path.encode("utf-8", "backslashreplace").decode()

        def row(record: int, cells: Any, content: Any, schema: Any = None) -> _Row:
            place = {"file": path} | ({"record": record} if record >= 0 else {})
            named = {f"sae_{name}" if name in cells else name: value for name, value in place.items()}
            where = str(file) if record < 0 else f"{file}, record {record}"
            return _Row(dict(cells) if is_one_table else named | dict(cells), content, where, schema)

        notes = Notes()
        done = 0
        has_content = False
        try:
            for entry in entries(file, self._config, notes):
                yield from (row(record, {}, None) for record in range(done, entry.record))
                cells, schema = (entry.row.fields, entry.row.schema) if entry.row else ({}, None)
                yield row(entry.record, cells, entry.content, schema)
                has_content |= entry.content is not None
                done = entry.record + 1
        except BadFileError as error:
            raise DataError(f"{file}: {error}.".replace("`text_field`", "--text")) from None
        yield from (row(record, {}, None) for record in range(done, notes.next_record))
        if notes.reason and not has_content:
            raise DataError(f"{file}: {notes.reason}.".replace("`text_field`", "--text"))
        bad = f"{file}: {notes.bad_records:,} records cannot be read, of which the first is this: {notes.reason}."
        if notes.bad_records > max(_MOST_BAD_SHARE * notes.next_record, 1):
            raise DataError(bad)
        if warns and notes.bad_records:
            self._runtime.log.warning(f"{bad} Each has an empty row.")
        if warns and notes.warning:
            self._runtime.log.warning(f"{file}: {notes.warning.partition(';')[0]}.")
