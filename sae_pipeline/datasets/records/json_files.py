"""JSON Lines, JSON arrays, and objects that are printed over several lines."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import ijson

from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.records.encodings import has_broken_bytes, lines
from sae_pipeline.datasets.records.record import Fields, Record
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES, TOO_LONG
from sae_pipeline.errors import first_line

_PARSER = json.JSONDecoder(strict=False)
_Value = tuple[str, int, Any]


def json_records(blocks: Iterator[str], fields: Fields, notes: Notes) -> Iterator[Record]:
    after = f" after byte {notes.place:,}" if notes.place else ""
    start = next((block for block in blocks if block.strip()), "")
    blocks = itertools.chain([start], blocks)
    opening = start.lstrip()
    if after:
        values = _one_per_line(blocks, notes, after)
    elif re.match(r"\[\s*(\{|\]?\s*$)", opening):
        values = _nested(blocks, "item", with_floats=fields.takes_all)
    elif opening.partition("\n")[0].strip() == "{":
        values = _nested(blocks, "", with_floats=fields.takes_all)
    else:
        values = _one_per_line(blocks, notes)
    for where, size, value in values:
        number = notes.count_record()
        if not isinstance(value, dict) or not value:
            notes.lacks_field |= bool(value)
            notes.reject(f"{where} is not an object with the field {fields.wanted[0]!r}", size)
        elif field := fields.pick(value):
            yield Record(where, size, value, field, number)
        elif fields.may_lack:
            notes.reason = notes.reason or f"{where} {fields.lack('field', value)}"
            yield Record(where, size, value, fields.wanted[0], number)
        else:
            notes.lacks_field = True
            notes.reject(f"{where} {fields.lack('field', value)}", size)


def _one_per_line(blocks: Iterator[str], notes: Notes, after: str = "") -> Iterator[_Value]:
    for count, line in enumerate(lines(blocks), 1):
        number = f"{count}{after}"
        if isinstance(line, int):
            notes.count_record()
            notes.reject(f"line {number} {TOO_LONG}", line)
        elif has_broken_bytes(line):
            notes.count_record()
            notes.reject(f"line {number} has broken bytes", len(line))
        elif line and not line.isspace():
            try:
                value = _PARSER.decode(line)
            except (ValueError, RecursionError):
                notes.count_record()
                notes.reject(f"line {number} is not valid JSON", len(line))
            else:
                yield f"line {number}", len(line), value


def _nested(blocks: Iterator[str], prefix: str, *, with_floats: bool) -> Iterator[_Value]:
    """After an error no later record can be found, so the file is bad."""
    values = ijson.sendable_list()
    parser = ijson.items_coro(values, prefix, multiple_values=True)
    number = 0
    size = 0
    try:
        for block in itertools.chain(filter(None, blocks), [""]):
            parser.send(block.encode()) if block else parser.close()
            size = size + len(block)
            if size > MAX_RECORD_BYTES:
                raise BadFileError(f"record {number + 1} {TOO_LONG}")
            for value in values:
                number += 1
                if with_floats:  # ijson gives decimals. Its own floats would refuse a whole number of 64 bits.
                    value = json.loads(json.dumps(value, default=float))
                yield f"record {number}", size // len(values), value
            size = 0 if values else size
            values.clear()
    except (ijson.JSONError, UnicodeError) as error:
        raise BadFileError(f"it is not valid JSON after record {number + len(values)} ({first_line(error)})") from None
