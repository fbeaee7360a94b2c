"""Streaming the documents of a text file: a plain file is one, and each JSON Lines or Parquet record is one."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from sae_pipeline.datasets.decoder import BadFileError, bad_file
from sae_pipeline.datasets.text.encodings import find_encoding
from sae_pipeline.errors import suggest

_BLOCK = 1 << 18


def container(name: str) -> str:
    """How a file is read, which its content alone does not say."""
    return next((suffix for suffix in (".jsonl", ".jsonl.gz", ".parquet") if name.lower().endswith(suffix)), "")


def documents(path: Path, encoding: str | None, field: str, warnings: list[str]) -> Iterator[Iterable[str]]:
    """Each document as blocks of text with Unix line ends and no byte-order marks."""
    kind = container(path.name)

    def opener() -> IO[bytes]:
        return cast(IO[bytes], gzip.open(path) if kind == ".jsonl.gz" else path.open("rb"))

    if kind == ".parquet":
        yield from _record_texts(_parquet_values(path, field), field)
        return
    try:
        with opener() as stream:
            encoding, guessed = find_encoding(stream, encoding)
        stream = opener()
    except (OSError, EOFError, zlib.error) as error:
        raise bad_file(error) from None
    if guessed:
        warnings.append(f"not UTF-8, so read as {encoding}; set `encoding` if that is wrong")
    with io.TextIOWrapper(stream, encoding) as file:
        if kind:
            yield from _record_texts(_json_values(_guarded(file, encoding), field), field)
        else:
            yield _guarded(iter(lambda: file.read(_BLOCK), ""), encoding)


def _without_marks(text: str) -> str:
    """Byte-order marks, DOS end-of-file marks and NUL padding are no part of the text."""
    return text.replace("\ufeff", "").replace("\x1a", "").replace("\0", "")


def _guarded(blocks: Iterable[str], encoding: str) -> Iterator[str]:
    try:
        for block in blocks:
            yield _without_marks(block)
    except UnicodeError:
        raise BadFileError(
            f"it has broken bytes, so it is not valid {encoding}; save it again, or set `encoding`"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise bad_file(error) from None


def _json_values(lines: Iterable[str], field: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError):
            raise BadFileError(f"line {number} is not valid JSON") from None
        if not isinstance(record, dict) or field not in record:
            hint = suggest(field, record) if record and isinstance(record, dict) else "Put one record on each line."
            raise BadFileError(f"line {number} has no field {field!r}; set `text_field`. {hint}")
        yield f"line {number}", record[field]


def _parquet_values(path: Path, field: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            if field not in (names := file.schema_arrow.names):
                raise BadFileError(f"it has no column {field!r}; set `text_field`. {suggest(field, names)}")
            values = (value for batch in file.iter_batches(256, columns=[field]) for value in batch[0].to_pylist())
            yield from ((f"row {number}", value) for number, value in enumerate(values))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise bad_file(error, "it is not valid Parquet") from None


def _record_texts(values: Iterator[tuple[str, Any]], field: str) -> Iterator[list[str]]:
    for where, value in values:
        if isinstance(value, str):
            yield [_without_marks(value).replace("\r\n", "\n").replace("\r", "\n")]
        elif value is not None:
            raise BadFileError(f"in {where}, {field!r} is {type(value).__name__}, not text; set `text_field`")
