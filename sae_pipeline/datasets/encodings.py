"""Finding a text file's encoding."""

import codecs
import re
from collections.abc import Callable
from typing import IO

from sae_pipeline.datasets.maker import BadFileError

_BLOCK = 1 << 18
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LATIN = ("cp1252", "latin-1", "mac-roman", "cp1250", "cp850")
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_PUNCTUATION = set("\u2018\u2019\u201c\u201d\u2013\u2014\u2026\xa0\xad")


def find_encoding(opener: Callable[[], IO[bytes]], stated: str | None) -> tuple[str, bool]:
    """The encoding, and whether it is a guess."""
    with opener() as file:
        head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, False
    if stated:
        return stated, False
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 and min(even, odd) <= max(even, odd) / 10:
        return ("utf-16-be" if even > odd else "utf-16-le"), True
    if len(_CONTROLS.findall(head)) > len(head) / 50:
        raise BadFileError("it holds binary data, not text")
    with opener() as file:
        sample = _first_non_utf8(file)
    return ("utf-8", False) if sample is None else (_guess(sample), True)


def _first_non_utf8(file: IO[bytes]) -> bytes | None:
    """The first block that is not UTF-8, if the file is in another encoding."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    multibyte, block = 0, b""
    try:
        while following := file.read(_BLOCK):
            block = following
            multibyte += len(block) - len(decoder.decode(block))
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        text = block.decode("utf-8", "replace")
        broken = text.count("\ufffd")
        if multibyte + len(re.findall("[^\0-\x7f\ufffd]", text)) > 2 * broken:
            raise BadFileError("it is UTF-8 with broken bytes; save it again, or set `encoding`") from None
        return block + file.readline(4096)
    return None


def _guess(sample: bytes) -> str:
    runs = re.findall(rb"[\x80-\xff]+", sample)
    high = sum(map(len, runs))
    # Statistical detectors confuse Latin code pages when accents are few, so those are scored by how words look.
    if high <= 2 * len(runs) and high < len(sample) / 3:
        return min(_LATIN, key=lambda encoding: _oddities(sample, encoding))
    from charset_normalizer import from_bytes

    if (best := from_bytes(sample).best()) is None:
        raise BadFileError("its encoding is not recognized; set `encoding`")
    return best.encoding


def _oddities(sample: bytes, encoding: str) -> float:
    try:
        text = f" {sample.decode(encoding)} "
    except UnicodeDecodeError:
        return float("inf")
    count = 0
    for match in re.finditer("[^\0-\x7f]", text):
        before, character, after = text[match.start() - 1], match[0], text[match.end()]
        if character.isalpha():
            count += (before.islower() and character.isupper()) or character in "ˆˇƒªº"
        elif character not in _PUNCTUATION:
            count += not character.isprintable() or (before.isalpha() and after.isalpha()) or character in "‚„†‡‰"
    return count
