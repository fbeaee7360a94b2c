"""Reading a column's cells as numbers or as dates, as people write them."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime
from functools import partial
from typing import Any

_NOT_KNOWN = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_LEAST_SHARE_READ = 0.95
_WITH_POINT = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d*)(\.\d*)?(e[-+]?\d+)?")
_WITH_COMMA = re.compile(r"[-+]?(\d{1,3}(\.\d{3})+|\d*)(,\d*)?")
_UNITS = str.maketrans("", "", "$€£¥% \xa0")
_TIME_OF_DAY = re.compile(r",?\s+\d{1,2}:\d\d.*")
_WITH_SLASHES = re.compile(r"(\d\d?)/(\d\d?)/\d\d")
_DATE_FORMS = (
    *("%Y-%m", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y"),
    *("%B %d, %Y", "%b %d, %Y", "%d %B %Y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%B %Y", "%b %Y", "%a, %d %b %Y"),
)

Parser = Callable[[str], float]


def as_text(value: Any) -> str:
    """Empty for a missing value."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.isoformat() if isinstance(value, date) else str(value).strip()


def as_numbers(counts: dict[str, int]) -> list[float] | None:
    """`counts` has how often each cell comes. None unless nearly all are numbers, and then NaN for the others."""
    return _read_by_best(counts, [_with_point, _with_comma])


def as_days(counts: dict[str, int]) -> list[float] | None:
    """The same for dates, as days from 1970."""
    return _read_by_best(counts, [_iso_days, *(partial(_days, form) for form in _DATE_FORMS)])


def doubtful_date(cells: Iterable[str]) -> str | None:
    """One that reads as two different days, if no other tells whether the month comes first."""
    matches = [match for cell in cells if (match := _WITH_SLASHES.match(cell))]
    if any(max(int(match[1]), int(match[2])) > 12 for match in matches):
        return None
    return next((match.string for match in matches if int(match[1]) != int(match[2])), None)


def _read_by_best(counts: dict[str, int], parsers: list[Parser]) -> list[float] | None:
    known = {cell: count for cell, count in counts.items() if cell.lower() not in _NOT_KNOWN}
    most_unread = (1 - _LEAST_SHARE_READ) * sum(known.values())
    best = None
    for parse in parsers:
        values = {}
        unread = 0
        for cell, count in known.items():
            try:
                values[cell] = parse(cell)
            except (ValueError, OverflowError):
                unread += count
                if unread > most_unread:
                    break
        if values and unread <= most_unread:
            best = values
            most_unread = unread - 1  # a later way of reading must do better
    return None if best is None else [best.get(cell, math.nan) for cell in counts]


def _with_point(cell: str) -> float:
    bare = cell.translate(_UNITS).lower()
    if not _WITH_POINT.fullmatch(bare) or not math.isfinite(number := float(bare.replace(",", ""))):
        raise ValueError(cell)
    return number


def _with_comma(cell: str) -> float:
    bare = cell.translate(_UNITS)
    if not _WITH_COMMA.fullmatch(bare):
        raise ValueError(cell)
    return float(bare.replace(".", "").replace(",", "."))


def _iso_days(cell: str) -> float:
    if cell.isdigit() and not cell.startswith(("19", "20")):  # 20240331 is a date, and 10001231 rather a number
        raise ValueError(cell)
    return _since_1970(datetime.fromisoformat(cell.removesuffix(" UTC")))


def _days(form: str, cell: str) -> float:
    return _since_1970(datetime.strptime(_TIME_OF_DAY.sub("", cell), form))


def _since_1970(moment: datetime) -> float:
    return float((moment.date() - date(1970, 1, 1)).days)
