"""The documents of a file: a plain file is one, and so is each record."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.config.suffixes import RECORDS
from sae_pipeline.datasets.decoder import Notes
from sae_pipeline.datasets.files.raw_file import RawFile
from sae_pipeline.datasets.records.encodings import without_marks
from sae_pipeline.datasets.records.formats import plain_text, records
from sae_pipeline.datasets.records.record import Fields, Record

_ID_FIELDS = ("input_ids", "token_ids", "tokens")
_MASK = "attention_mask"


def documents(
    file: RawFile, encoding: str | None, field: str, notes: Notes, vocabulary_size: Callable[[], int]
) -> Iterator[Iterable[str] | NDArray[np.int32]]:
    """Each as blocks of text with Unix line ends and no byte-order marks, or as token ids."""
    if file.form not in RECORDS:
        yield plain_text(file, encoding, notes)
        return
    fields = Fields("text_field", (field, *_ID_FIELDS) if field == "text" else (field,), (_MASK,))
    for record in records(file, fields, encoding, notes):
        value = record.fields[record.field]
        if isinstance(value, str):
            notes.accept(record.size)
            yield [without_marks(value).replace("\r\n", "\n").replace("\r", "\n")]
        elif value is None or value == []:
            notes.accept(record.size)
        elif isinstance(ids := _token_ids(record, value, vocabulary_size), str):
            notes.reject(f"in {record.where}, {record.field!r} {ids}", record.size)
        else:
            notes.accept(record.size)
            yield ids


def _token_ids(record: Record, value: Any, vocabulary_size: Callable[[], int]) -> NDArray[np.int32] | str:
    """Without their padding; or what is wrong."""
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        return f"is {type(value).__name__}, not text or token ids; set `text_field`"
    mask = record.fields.get(_MASK)
    if isinstance(mask, list) and len(mask) == len(value):
        value = [token for token, is_real in zip(value, mask, strict=True) if is_real]
    for token in (min(value, default=0), max(value, default=0)):
        if not 0 <= token < vocabulary_size():
            return f"has the id {token}, outside the vocabulary of {vocabulary_size()}; name its own `tokenizer`"
    return np.array(value, np.int32)
