"""CSV and TSV, with a header."""

import csv
import itertools
import re
import statistics
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.records.encodings import has_broken_bytes, lines
from sae_pipeline.datasets.records.record import Fields, Record
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES, TOO_LONG

_MOST_TITLE_LINES = 20
_ROWS_TO_FIND_WIDTH = 50


class _Lines:
    """Remembers the lines of the current row, so that one stray quote costs one line and not all that follow."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._source = lines(blocks)
        self._returned = deque[str]()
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

    def peek(self) -> str:
        """The next line, which stays to be read. It is empty at the end."""
        line = next(self, "")
        if line:
            self._returned.appendleft(self.used.pop())
            self.number -= 1
        return line

    def keep_only_the_first(self) -> None:
        self._returned.extendleft(reversed(self.used[1:]))
        self.number -= len(self.used) - 1
        del self.used[1:]


class _Header(NamedTuple):
    names: list[str]
    """With the wanted ones as the project file spells them."""
    as_written: list[str]
    delimiter: str
    is_spaced: bool
    """A space follows each delimiter, as people type it."""


class _Row(NamedTuple):
    where: str
    size: int
    cells: list[str] | None
    """None for a line with a stray quote."""

    @property
    def is_empty(self) -> bool:
        return self.cells is not None and not any(map(str.strip, self.cells))


def sheet_records(blocks: Iterator[str], fields: Fields, notes: Notes, usual: str) -> Iterator[Record]:
    """`usual` is the delimiter that the file's suffix stands for."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    source = _Lines(blocks)
    header = _find_header(source, fields, notes, usual)
    if header is None:
        return
    field = fields.pick(header.names) or ""
    column = header.names.index(field)
    extra = {name: header.names.index(name) for name in fields.extra if name in header.names}
    rows = _rows(source, header)
    first_rows = list(itertools.islice(rows, _ROWS_TO_FIND_WIDTH))
    width = _usual_width(first_rows, header)
    all_names = _distinct(header.as_written)
    for row in itertools.chain(first_rows, rows):
        where, size, cells = row
        number = notes.count_record()
        if row.is_empty:
            continue
        if cells is None:
            notes.reject(f"{where} has a stray quote", size)
        elif len(cells) <= column or _is_too_wide(cells, header, column, width):
            notes.reject(f"{where} has {len(cells)} columns, and the header {len(header.names)}", size)
        elif has_broken_bytes(cells[column]):
            notes.reject(f"{where} has broken bytes", size)
        elif fields.takes_all:
            repaired = (cell.encode(errors="surrogateescape").decode(errors="replace") for cell in cells)
            padded = itertools.chain(repaired, itertools.repeat(""))
            yield Record(where, size, dict(zip(all_names, padded, strict=False)), all_names[column], number)
        else:
            present = {name: cells[at].strip() for name, at in extra.items() if at < len(cells)}
            beside = {name: cell for name, cell in present.items() if not has_broken_bytes(cell)}
            yield Record(where, size, beside | {field: cells[column]}, field, number)


def _distinct(names: list[str]) -> list[str]:
    """A name that is blank or comes again gets its column's number."""
    return [
        name if name and names.index(name) == at else f"{name or 'column'}_{at + 1}" for at, name in enumerate(names)
    ]


def _find_header(source: _Lines, fields: Fields, notes: Notes, usual: str) -> _Header | None:
    """The first line with the wanted column, by any delimiter: spreadsheets choose that by locale.

    A title may stand above it, on lines that fill fewer cells than the header does, or that read as no header.
    """
    above: list[str] = []
    for line in itertools.islice(filter(str.strip, source), _MOST_TITLE_LINES):
        stated = re.fullmatch(r"sep=(.)\n", line)
        if stated:
            usual = stated[1]
            continue
        for delimiter in usual + ",;\t|":
            names = _as_spelled(_cells(line, delimiter), fields)
            if not fields.pick(names):
                continue
            if _filled(line, delimiter) == 1:
                is_header = not _is_wider_header(source.peek(), fields)  # a title may be the column's name
            else:
                is_header = all(_is_title(each, line, delimiter) for each in above)
            if is_header:
                return _Header(
                    names, _cells(line, delimiter), delimiter, 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                )
        above.append(line)
    if not above:
        return None
    notes.lacks_field = True
    raise BadFileError(f"it {fields.lack('column', _samples(above, usual))}")


def _is_title(line: str, header: str, delimiter: str) -> bool:
    """Without this test, a row with the wanted name as a value would pass for the header."""
    has_number = re.search(r"\b\d{2,}\b", line) is not None  # such as a year
    is_prose = f"{delimiter} " in line and f"{delimiter} " not in header
    return _filled(line, delimiter) < _filled(header, delimiter) or has_number or is_prose


def _is_wider_header(line: str, fields: Fields) -> bool:
    rows = (_cells(line, delimiter) for delimiter in ",;\t|")
    return any(len(cells) > 1 and fields.pick(_as_spelled(cells, fields)) for cells in rows)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _filled(line: str, delimiter: str) -> int:
    return sum(map(bool, _cells(line, delimiter)))


def _as_spelled(names: list[str], fields: Fields) -> list[str]:
    """People capitalize a header."""
    spelled = {name.lower(): name for name in (*fields.extra, *fields.wanted)}
    if fields.pick(names):
        return names
    return [spelled.get(name.lower(), name) for name in names]


def _samples(lines: list[str], usual: str) -> dict[str, str]:
    """For a sheet without the wanted column: each of its columns, with a value."""
    delimiter = max(usual + ",;\t|", key=lambda each: statistics.median_low(_filled(line, each) for line in lines))
    rows = [_cells(line, delimiter) for line in lines]
    width = statistics.median_high(_filled(line, delimiter) for line in lines)
    header, *below = itertools.dropwhile(lambda cells: sum(map(bool, cells)) < min(width, 2), rows)
    return dict(zip(header, [*(below[0] if below else ()), *[""] * len(header)], strict=False))


def _rows(source: _Lines, header: _Header) -> Iterator[_Row]:
    """Without blank lines. A row of empty cells counts, as it does in a spreadsheet."""
    is_tsv = header.delimiter == "\t"
    columns = len(header.names)
    reader = csv.reader(source, delimiter=header.delimiter, strict=True, skipinitialspace=header.is_spaced)
    while True:
        source.used = []
        where = f"line {source.number + 1}"
        cells: list[str] | None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells is None or (is_tsv and _joins_whole_rows(source.used, columns)):
            source.keep_only_the_first()
            cells = source.used[0].split("\t") if is_tsv else None
        if columns == 1 and (cells is None or len(cells) > 1):  # with one column, a delimiter is text
            cells = ["\n".join(source.used)]
        if cells is None or len(cells) > 1 or source.used[0].strip():
            yield _Row(where, sum(map(len, source.used)), cells)


def _joins_whole_rows(lines: list[str], columns: int) -> bool:
    """Many TSV files never quote. There a quote seems to join lines, of which the first and last are whole rows."""
    if columns == 1 or len(lines) == 1 or any(line.count("\t") != columns - 1 for line in (lines[0], lines[-1])):
        return False
    # A quoted cell of two lines with a tab in it looks the same. Only a writer that quotes doubles its quotes.
    return len(lines) > 2 or '""' not in "".join(lines)


def _usual_width(rows: list[_Row], header: _Header) -> int:
    """Some programs end every row with a delimiter."""
    widths = Counter(len(row.cells) for row in rows if row.cells and not row.is_empty)
    return max(len(header.names), min(widths, key=lambda width: (-widths[width], width), default=0))


def _is_too_wide(cells: list[str], header: _Header, column: int, usual_width: int) -> bool:
    """An unquoted delimiter pushes the rest of the text into the next column, also if the last cell is then empty."""
    has_spilled = len(cells) > usual_width and any(cells[column + 1 :])
    return has_spilled or any(cells[len(header.names) :])
