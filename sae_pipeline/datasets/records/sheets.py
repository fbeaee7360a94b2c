"""CSV and TSV, with a header."""

import csv
import re
from collections import deque
from collections.abc import Iterator

from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.records.encodings import has_broken_bytes, lines
from sae_pipeline.datasets.records.record import Fields, Record
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES, TOO_LONG


class _Lines:
    """Remembers the lines of the current row, so that one stray quote costs one line and not all that follow."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._source, self._returned = lines(blocks), deque[str]()
        self.used: list[str] = []
        self.number = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._source)
        if isinstance(line, int):
            raise BadFileError(f"line {self.number + 1} {TOO_LONG}")
        self.used.append(line)
        self.number += 1
        return line + "\n"

    def keep_only_the_first(self) -> None:
        self._returned.extendleft(reversed(self.used[1:]))
        self.number -= len(self.used) - 1
        del self.used[1:]


def sheet_records(blocks: Iterator[str], fields: Fields, notes: Notes, usual: str) -> Iterator[Record]:
    """The delimiter is the one that finds the wanted column in the header: spreadsheets choose it by locale."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    source = _Lines(blocks)
    first = next((line for line in source if line.strip()), "")
    if stated := re.fullmatch(r"sep=(.)\n", first):
        usual, first = stated[1], next(source, "")
    if not first:
        return
    headers = {each: [name.strip() for name in next(csv.reader([first], delimiter=each))] for each in usual + ",;\t|"}
    spelled = {name.lower(): name for name in (*fields.extra, *fields.wanted)}
    for each, names in headers.items():  # people capitalize a header
        headers[each] = names if fields.pick(names) else [spelled.get(name.lower(), name) for name in names]
    delimiter = next((each for each, names in headers.items() if fields.pick(names)), None)
    if delimiter is None:
        raise BadFileError(f"it {fields.lack('column', max(headers.values(), key=len))}")
    header, rows = headers[delimiter], csv.reader(source, delimiter=delimiter, strict=True)
    field = fields.pick(header) or ""
    column = header.index(field)
    extra = {name: header.index(name) for name in fields.extra if name in header}
    while True:
        source.used, where = [], f"line {source.number + 1}"
        row: list[str] | None
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:
            source.keep_only_the_first()
            row = source.used[0].split("\t") if delimiter == "\t" else None  # many TSV files never quote
        if len(header) == 1 and (row is None or len(row) > 1):  # with one column, a delimiter is text
            row = ["\n".join(source.used)]
        if row is not None and not any(map(str.strip, row)):
            continue
        size = sum(map(len, source.used))
        if row is None:
            notes.reject(f"{where} has a stray quote", size)
        elif len(row) <= column or any(row[len(header) :]):
            notes.reject(f"{where} has {len(row)} columns, and the header {len(header)}", size)
        elif has_broken_bytes(row[column]):
            notes.reject(f"{where} has broken bytes", size)
        else:
            beside = {
                name: row[at].strip() for name, at in extra.items() if at < len(row) and not has_broken_bytes(row[at])
            }
            yield Record(where, size, beside | {field: row[column]}, field)
