"""The order in which a cap takes one file's pieces: from all over the file, where that is cheap to reach.

A small file is read whole. A large one that can seek is divided into parts, which take turns that double. Any other is
read from its start. Reading a whole file gives the same pieces, and works out the turn that each would have had.
"""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from pyarrow import parquet

from sae_pipeline.config import suffixes
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Notes, Piece
from sae_pipeline.datasets.records.encodings import BLOCK
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES, opened
from sae_pipeline.engine.files.raw_file import RawFile

_MOST_PARTS = 64
_FEWEST_REMOTE_PARTS = 3
_REMOTE_PART = 1 << 23
_SMALL_TEXT = 1 << 20
_SMALL_RECORDS = BLOCK
_UNCOUNTED = -(1 << 62)
_GOLDEN = (math.sqrt(5) - 1) / 2
Place = tuple[int, int]
"""A piece's part, and its number within that."""


def first_turn(size: int) -> int:
    """How many pieces a file of that size gives at first. A large file costs more to open."""
    return max(math.isqrt(size >> 20), 1)


def _spread_keys(numbers: NDArray[np.int64]) -> NDArray[np.float64]:
    """In their order, any first few lie evenly over the whole. Number 0, such as a table of contents, is last."""
    return np.asarray((numbers * _GOLDEN - 1e-9) % 1)


def _spread_order(count: int) -> list[int]:
    return cast(list[int], np.argsort(_spread_keys(np.arange(count))).tolist())


@dataclass(frozen=True)
class Spreading:
    file: RawFile
    is_small: bool = False
    parts: int = 1
    part_size: int = 1 << 62
    """In bytes, or in row groups."""
    first_take: int = 1
    """The pieces of a part's first turn."""
    _counted: dict[int, int] = field(default_factory=lambda: {0: 0})
    """The number of records before each of some places."""

    @classmethod
    def of(cls, file: RawFile) -> "Spreading":
        size = file.listed.size
        is_plain = file.form not in (*suffixes.RECORDS, *suffixes.PICTURES)
        if file.compression or file.form in suffixes.PICTURES:
            return cls(file)
        if size <= (_SMALL_TEXT if is_plain else _SMALL_RECORDS):
            return cls(file, is_small=True)
        if not file.can_seek():
            return cls(file)
        with suppress(BadFileError):  # reading it says what is wrong
            if file.form == ".parquet":
                with opened(file) as stream:
                    groups = max(parquet.ParquetFile(stream).num_row_groups, 1)
                part_size = math.ceil(groups / _MOST_PARTS)
                # Opening a row group reads a whole page of it.
                return cls(file, False, math.ceil(groups / part_size), part_size, max(first_turn(size), size >> 22))
            if (is_plain or file.form in suffixes.JSON) and _can_start_anywhere(file, is_plain):
                part_size = BLOCK * math.ceil(size / BLOCK / _most_parts(file))
                return cls(file, False, math.ceil(size / part_size), part_size, 1 if is_plain else first_turn(size))
        return cls(file)

    def part_at(self, notes: Notes) -> int:
        """Of the piece that was just read."""
        return notes.place // self.part_size

    def turns(self, parts: NDArray[np.int64]) -> NDArray[np.int64]:
        """For all the file's pieces, from the part of each: its place in the order of `pieces`."""
        numbers = np.arange(len(parts)) - np.searchsorted(parts, parts)
        if self.is_small:
            return np.argsort(np.argsort(_spread_keys(numbers)))
        rounds = np.frexp(numbers // self.first_take + 1)[1]
        return np.argsort(np.lexsort((numbers, _spread_keys(parts), rounds)))

    def pieces(self, decoder: Decoder, notes: Notes) -> Generator[tuple[Place, Piece], None, None]:
        """It may be closed early. `notes` then tell of what was read."""
        if self.is_small:
            found = list(decoder.pieces(self.file, notes))
            yield from (((0, number), found[number]) for number in _spread_order(len(found)))
        elif self.parts == 1:
            with closing(self._part(decoder, 0, notes)) as pieces:
                yield from (((0, number), piece) for number, piece in enumerate(pieces))
        else:
            by_part: dict[int, Notes] = {}
            try:
                yield from self._in_turns(decoder, by_part)
            finally:
                for part in sorted(by_part):
                    notes.add(by_part[part])

    def _in_turns(self, decoder: Decoder, by_part: dict[int, Notes]) -> Iterator[tuple[Place, Piece]]:
        """A part is read from its start for each turn, so that only one is open at a time."""
        unfinished = _spread_order(self.parts)
        for doubling in itertools.count():
            start = self.first_take * (2**doubling - 1)
            end = 2 * start + self.first_take
            for part in list(unfinished):
                by_part[part] = Notes()
                last = -1
                with closing(self._part(decoder, part, by_part[part])) as pieces:
                    for last, piece in itertools.islice(enumerate(pieces), start, end):
                        yield (part, last), piece
                if last < end - 1:
                    unfinished.remove(part)
            if not unfinished:
                return

    def _part(self, decoder: Decoder, part: int, notes: Notes) -> Generator[Piece, None, None]:
        notes.place = self._start_of(part, decoder)
        if notes.place and self.file.form in suffixes.JSON:
            notes.next_record = self._records_before(notes.place)
        with closing(cast(Generator[Piece, None, None], decoder.pieces(self.file, notes))) as pieces:
            for piece in pieces:
                if self.part_at(notes) > part:
                    return
                if self.part_at(notes) == part:
                    yield piece

    def _records_before(self, place: int) -> int:
        """Of JSON Lines. Counting them in a remote file would download all that a cap is meant to save."""
        if self.file.is_remote:
            return _UNCOUNTED + place
        start = max(known for known in self._counted if known <= place)
        count = self._counted[start]
        with opened(self.file) as stream:
            stream.seek(start)
            while stream.tell() < place and (line := stream.readline(place - stream.tell())):
                count += not line.isspace()
        self._counted[place] = count
        return count

    def _start_of(self, part: int, decoder: Decoder) -> int:
        start = part * self.part_size
        if not start or self.file.form == ".parquet":
            return start
        with opened(self.file) as stream:
            if self.file.form in suffixes.JSON:
                return _line_start(stream, start, MAX_RECORD_BYTES)
            return _line_start(stream, max(start - decoder.lead_in, 0), BLOCK)


def _most_parts(file: RawFile) -> int:
    """Each part of a remote file costs a request, and a cap should download only a small share of the file."""
    if not file.is_remote:
        return _MOST_PARTS
    return min(max(file.listed.size // _REMOTE_PART, _FEWEST_REMOTE_PARTS), _MOST_PARTS)


def _can_start_anywhere(file: RawFile, is_plain: bool) -> bool:
    """Not UTF-16, whose bytes come in pairs, and no JSON but that with one record on each line."""
    with opened(file) as stream:
        head = stream.read(BLOCK)
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head or (b"\r" in head and b"\n" not in head):
        return False
    first_line = head.removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")[0].strip()
    return is_plain or (first_line.startswith(b"{") and first_line != b"{")


def _line_start(stream: BinaryIO, place: int, reach: int) -> int:
    """Where the line begins that holds that byte, or else, if that is beyond reach, a character near it."""
    for end in range(place, max(place - reach, 0), -BLOCK):
        start = stream.seek(max(end - BLOCK, 0))
        newline = stream.read(end - start).rfind(b"\n")
        if newline >= 0 or start == 0:
            return start + newline + 1
    stream.seek(place)
    return place + next((at for at, byte in enumerate(stream.read(4)) if byte & 0xC0 != 0x80), 0)
