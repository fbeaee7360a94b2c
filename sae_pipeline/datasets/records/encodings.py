"""Bytes to text, in one pass."""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import chardet

from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES

BLOCK = 1 << 16
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_NOT_ASCII = re.compile(rb"[\x80-\xff]")


def text_blocks(stream: BinaryIO, stated: str | None, notes: Notes, errors: str = "strict") -> Iterator[str]:
    """With Unix line ends, and without marks. It reads from `notes.place` on, and keeps that up to date."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for text in _decoded(stream, stated, notes, errors):
        yield without_marks(line_ends.decode(text))
    yield line_ends.decode("", final=True)


def without_marks(text: str) -> str:
    """Byte-order marks, DOS end-of-file marks and NUL padding are no part of the text."""
    return text.replace("\ufeff", "").replace("\x1a", "").replace("\0", "")


def _blocks(stream: BinaryIO, start: int) -> Iterator[tuple[int, bytes]]:
    """Each with its offset. They end at the same places wherever reading starts."""
    if start:
        stream.seek(start)
    while block := stream.read(BLOCK - start % BLOCK):
        yield start, block
        start += len(block)


def _decoded(stream: BinaryIO, stated: str | None, notes: Notes, errors: str) -> Iterator[str]:
    blocks = _blocks(stream, notes.place)
    # The first byte that tells an encoding may come gigabytes in. Only UTF-16 and UTF-32 show it by their NULs.
    for notes.place, block in blocks:
        if stated or not block.isascii() or (notes.place == 0 and b"\0" in block):
            break
        yield block.decode("ascii")
    else:
        return
    read_ahead = [(notes.place, block), *itertools.islice(blocks, 1)]
    block = b"".join(content for _, content in read_ahead)
    telling = _NOT_ASCII.search(block)
    if stated:
        sample = block[:4]
    else:
        sample = block[max(telling.start() - 128, 0) // 4 * 4 if telling else 0 :]
    encoding = _encoding(sample, stated, notes)
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    try:
        for notes.place, block in itertools.chain(read_ahead, blocks):
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise BadFileError(
            f"it has broken bytes, so it is not valid {encoding}; save it again, or set `encoding`"
        ) from None


def _encoding(sample: bytes, stated: str | None, notes: Notes) -> str:
    """A byte-order mark overrides the stated one."""
    # Latin-9 is so like cp1252, and so much rarer, that it would only take that one's files.
    found = chardet.detect(sample, compat_names=False, prefer_superset=True, exclude_encodings=["iso8859-15"])
    encoding = found["encoding"] or ""
    if encoding in _MARKED:
        return encoding
    if stated:
        return stated
    if not encoding.startswith(_MARKED) and _is_mostly_utf8(sample):
        return "utf-8"
    if not encoding:
        raise BadFileError("it holds binary data, not text")
    notes.warning = f"not UTF-8, so read as {encoding}; set `encoding` if that is wrong"
    return encoding


def _is_mostly_utf8(sample: bytes) -> bool:
    """Such a file is refused for its few broken bytes. Any code page would accept it, and garble all of it."""
    text = sample.decode("utf-8", "replace")
    return len(sample) - len(text) >= 2 * text.count("\ufffd")


def lines(blocks: Iterable[str]) -> Iterator[str | int]:
    """Without their ends. One that is over the limit is never held whole, and gives its length."""
    parts: list[str] = []
    length = 0
    for block in blocks:
        first, *others = block.split("\n")
        length += len(first)
        if length <= MAX_RECORD_BYTES:
            parts.append(first)
        if others:
            yield "".join(parts) if length <= MAX_RECORD_BYTES else length
            yield from others[:-1]
            parts = others[-1:]
            length = len(others[-1])
    if length:
        yield "".join(parts) if length <= MAX_RECORD_BYTES else length


def has_broken_bytes(text: str) -> bool:
    """For text that was decoded with `surrogateescape`."""
    try:
        return not text.isascii() and not text.encode()
    except UnicodeEncodeError:
        return True
