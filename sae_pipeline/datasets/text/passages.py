"""Cutting text into passages at line ends chosen by their content, so that an edit changes only those near it.

A cut falls just before a line's trailing whitespace. Tokenizers split there anyway, so the passages' tokens,
joined, are the tokens of the whole text.
"""

import re
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

_LONGEST_OVER_SHORTEST = 8
_LOOKAHEAD = 64
_SENTENCE_END = "(?s)(?:。|！|？).".encode()


def shortest_passage(context: int) -> int:
    """In bytes. Passages average twice this, which is about 16 windows or more."""
    return max(8192, 32 * context)


def cut_passages(blocks: Iterable[str], shortest: int) -> Iterator[bytes]:
    """UTF-8 passages that do not depend on how the text is divided into blocks."""
    longest = shortest * _LONGEST_OVER_SHORTEST
    text = b""
    start = 0
    for block in blocks:
        text = text[start:] + block.encode("utf-8", "ignore")
        start = 0
        while len(text) - start >= longest + _LOOKAHEAD:
            end = _next_cut(text, start, shortest, longest)
            yield text[start:end]
            start = end
    while start < len(text):
        end = _next_cut(text, start, shortest, longest)
        yield text[start:end]
        start = end


def _earliest_cut(text: bytes, start: int, shortest: int, limit: int) -> int:
    """Whitespace is not counted, so that copies which differ only in that are cut alike."""
    end = start
    lacking = shortest
    while lacking and end < limit:
        part = text[end : end + lacking]
        end = end + lacking
        lacking = lacking - len(part.translate(None, b" \t\n\x0b\x0c"))
    return min(end, limit)


def _next_cut(text: bytes, start: int, shortest: int, longest: int) -> int:
    if len(text) - start <= shortest:
        return len(text)
    limit = start + longest
    earliest = _earliest_cut(text, start, shortest, limit)
    line_start = max(start, text.rfind(b"\n", start, earliest) + 1)
    while (end := text.find(b"\n", max(line_start, earliest), limit)) >= 0:
        line = text[line_start:end].rstrip()
        # The chance of a cut is in proportion to the line's length, so the mean gap is `shortest` for any text.
        if zlib.crc32(line) * shortest < len(line) << 32 and text[end : end + _LOOKAHEAD].strip():
            return line_start + len(line)
        line_start = end + 1
    if len(text) < limit + _LOOKAHEAD:
        return len(text)
    for gap in (rb"\S\n", rb"\S\s", _SENTENCE_END):
        ends = [match.end() - 1 for match in re.compile(gap).finditer(text, start + shortest, limit)]
        if ends:
            return min(reversed(ends), key=lambda end: zlib.crc32(text[end - 32 : end]))
    limit = _least_hash(text, start + shortest, limit)
    while text[limit] & 0xC0 == 0x80:  # inside a character
        limit -= 1
    return limit


def _least_hash(text: bytes, first: int, limit: int) -> int:
    """The place whose 32 bytes before it have the least hash, and the last of several."""
    words = np.ndarray(limit - first + 24, "<u8", text, first - 32, (1,))
    hashes = np.zeros(limit - first, np.uint64)
    for shift in range(0, 32, 8):
        hashes = (hashes ^ (hashes >> np.uint64(29)) ^ words[shift:][: len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
    return limit - 1 - int(hashes[::-1].argmin())
