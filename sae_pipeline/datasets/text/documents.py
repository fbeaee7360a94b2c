"""The documents of a file: a plain file is one, and so is each record."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.config.suffixes import RECORDS
from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.records.encodings import without_marks
from sae_pipeline.datasets.records.formats import plain_text, records
from sae_pipeline.datasets.records.record import Fields, Record, label_in
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.store.records import WHOLE_FILE

_ID_FIELDS = ("input_ids", "token_ids", "tokens")
_ID_LIST = re.compile(r"\[[\d\s,]*\]|\d+[\s,][\d\s,]+")
_MASK = "attention_mask"


class Document(NamedTuple):
    content: Iterable[str] | NDArray[np.int32]
    """Blocks of text with Unix line ends and no byte-order marks, or token ids."""
    label: str | None = None
    record: int = WHOLE_FILE


def text_fields(field: str, label_field: str | None = None) -> Fields:
    extra = (_MASK, label_field) if label_field else (_MASK,)
    return Fields("text_field", (field, *_ID_FIELDS) if field == "text" else (field,), extra)


def plain(text: str) -> str:
    """A record's text as it is tokenized."""
    return without_marks(text).replace("\r\n", "\n").replace("\r", "\n")


def documents(
    file: RawFile,
    encoding: str | None,
    field: str,
    notes: Notes,
    vocabulary_size: Callable[[], int],
    label_field: str | None = None,
) -> Iterator[Document]:
    if file.form not in RECORDS:
        yield Document(plain_text(file, encoding, notes))
        return
    labels = (label_field,) if label_field else ()
    has_labels = False
    for record in records(file, text_fields(field, label_field), encoding, notes):
        value = record.fields[record.field]
        label = label_in(record.named_fields, labels)
        has_labels |= label is not None
        if record.field != field and isinstance(value, str) and value:
            value = _ids_in_text(value, record, notes)
        if isinstance(value, str):
            notes.accept(record.size)
            notes.empty_records += not value or value.isspace()
            yield Document([plain(value)], label, record.number)
        elif value is None or value == []:
            notes.accept(record.size)
            notes.empty_records += 1
        elif isinstance(ids := _token_ids(record, value, vocabulary_size), str):
            notes.reject(f"in {record.where}, {record.field!r} {ids}", record.size)
        else:
            notes.accept(record.size)
            yield Document(ids, label, record.number)
    if label_field and notes.records and not has_labels:
        notes.warning = (
            notes.warning or f"no record has a word or whole number under {label_field!r}; check `label_field`"
        )


def _ids_in_text(text: str, record: Record, notes: Notes) -> list[int]:
    """A sheet holds a list as text, such as `[5, 17]`. One number alone is rather a count of tokens."""
    if _ID_LIST.fullmatch(text.strip()):
        return [int(number) for number in re.findall(r"\d+", text)]
    notes.lacks_field = True
    raise BadFileError(
        f"{record.where} has no 'text', and its {record.field!r} is {text[:40]!r}, which is no list of token ids; "
        "set `text_field`"
    )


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
