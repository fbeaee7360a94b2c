"""Finding a text file's encoding."""

import re
from typing import IO

import chardet

from sae_pipeline.datasets.decoder import BadFileError

_BLOCK = 1 << 16
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_NOT_ASCII = re.compile(rb"[\x80-\xff]")


def find_encoding(file: IO[bytes], stated: str | None) -> tuple[str, bool]:
    """The encoding, and whether it is a guess. A byte-order mark overrides the stated one."""
    sample = file.read(4) if stated else _telling_bytes(file)
    # Latin-9 is so like cp1252, and so much rarer, that it would only take that one's files.
    found = chardet.detect(sample, compat_names=False, prefer_superset=True, exclude_encodings=["iso8859-15"])
    encoding = found["encoding"] or ""
    if encoding in _MARKED:
        return encoding, False
    if stated:
        return stated, False
    if not encoding.startswith(_MARKED) and _is_mostly_utf8(sample):
        return "utf-8", False
    if not encoding:
        raise BadFileError("it holds binary data, not text")
    return encoding, True


def _telling_bytes(file: IO[bytes]) -> bytes:
    """From the first byte that is not ASCII, which may come gigabytes in; or else the start."""
    first = block = file.read(_BLOCK)
    while block.isascii():
        if not (block := file.read(_BLOCK)):
            return first
    start = next(_NOT_ASCII.finditer(block)).start()
    return block[max(start - 128, 0) // 4 * 4 :] + file.read(_BLOCK)


def _is_mostly_utf8(sample: bytes) -> bool:
    """Such a file is refused for its few broken bytes. Any code page would accept it, and garble all of it."""
    text = sample.decode("utf-8", "replace")
    return len(sample) - len(text) >= 2 * text.count("\ufffd")
