"""Finding the Parquet type of a column whose values come a few at a time."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import pyarrow

_WHOLE = r"-?(0|[1-9]\d{0,17})"
"""A leading zero makes it a code, such as a ZIP code, which stays text."""
_TRUTHS = {"True": True, "TRUE": True, "true": True, "False": False, "FALSE": False, "false": False}
_NUMBER = re.compile(_WHOLE + r"(\.\d+)?([eE][-+]\d+)?")
_MOST_SPELLINGS = 4096
_NO_NUMBER = ("NA", "N/A", "#N/A", "NaN", "nan")


def _whole(cell: str) -> int:
    if not re.fullmatch(_WHOLE, cell):
        raise ValueError(cell)
    return int(cell)


def _number(cell: str) -> float:
    if cell in _NO_NUMBER:
        return math.nan
    if not _NUMBER.fullmatch(cell) or (cell.isdigit() and float(cell) > 2**53):
        raise ValueError(cell)
    return float(cell)


class SheetColumn:
    """Its cells are text. They become numbers or truth values if all of them are."""

    def __init__(self) -> None:
        self._readings: dict[Any, Callable[[str], Any]] = {
            pyarrow.int64(): _whole,
            pyarrow.float64(): _number,
            pyarrow.bool_(): _TRUTHS.__getitem__,
            pyarrow.string(): str,
        }
        self._has_value = False
        self._spellings: dict[float, str] = {}

    def see(self, values: list[Any], stated: Any) -> None:
        self._has_value |= any(value not in (None, "", *_NO_NUMBER) for value in values)
        for kind in list(self._readings):
            try:
                self._read(values, kind)
            except (ValueError, KeyError):
                del self._readings[kind]
        if pyarrow.float64() in self._readings and self._loses_a_difference(values):
            del self._readings[pyarrow.float64()]

    def _loses_a_difference(self, values: list[Any]) -> bool:
        """As between the versions 1.1 and 1.10."""
        for cell in (value for value in values if isinstance(value, str) and "." in value):
            if len(self._spellings) < _MOST_SPELLINGS:
                self._spellings.setdefault(float(cell), cell)
            if self._spellings.get(float(cell), cell) != cell:
                return True
        return False

    def _read(self, values: list[Any], kind: Any) -> list[Any]:
        return [None if value in (None, "") else self._readings[kind](str(value)) for value in values]

    def array(self, values: list[Any]) -> pyarrow.Array:
        kind = next(iter(self._readings)) if self._has_value else pyarrow.string()
        return pyarrow.array(self._read(values, kind), kind)


class TypedColumn:
    """Its values have types, as in JSON and Parquet. If no one type holds them all, they become JSON text."""

    def __init__(self) -> None:
        self._type = pyarrow.null()
        self._is_mixed = False
        self._has_huge_whole = False

    def see(self, values: list[Any], stated: Any) -> None:
        """`stated` is the type that a table gives them, if they are all from one."""
        self._has_huge_whole |= any(isinstance(value, int) and abs(value) > 2**53 for value in values)
        try:
            found = pyarrow.array(values).type if stated is None else stated
            schemas = [pyarrow.schema({"column": each}) for each in (self._type, found)]
            self._type = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
        except (pyarrow.ArrowException, OverflowError, UnicodeError):
            self._is_mixed = True
        self._is_mixed |= self._has_huge_whole and pyarrow.types.is_floating(self._type)

    def array(self, values: list[Any]) -> pyarrow.Array:
        if not self._is_mixed and "struct<>" not in str(self._type):  # Parquet has no empty object
            return pyarrow.array(values, self._type)
        texts = (each if each is None or isinstance(each, str) else json.dumps(each, default=str) for each in values)
        return pyarrow.array([each and each.encode(errors="replace") for each in texts], pyarrow.string())
