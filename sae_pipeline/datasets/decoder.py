"""What the dataset build needs from each kind of data."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.details import TokenFormat
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.store.records import WHOLE_FILE
from sae_pipeline.errors import first_line

_HOPELESS = 1000
"""A file that starts with so many bad records is not read on."""


class BadFileError(Exception):
    """One file cannot be read. The message is the reason."""


class ReadFault(BadFileError):
    """The machine failed to read it, which says nothing about the file."""


def bad_file(error: Exception, verdict: str = "") -> BadFileError:
    """Decoders raise `OSError` too, but with no error number, or with that of a seek to a made-up offset."""
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return ReadFault(f"cannot be read ({error.strerror}); the next build tries again")
    return BadFileError(f"{verdict} ({first_line(error)})" if verdict else first_line(error))


@dataclass(slots=True)
class Notes:
    """What reading one file found, beside its units."""

    warning: str = ""
    records: int = 0
    size: int = 0
    bad_records: int = 0
    bad_size: int = 0
    reason: str = ""
    """Of the first bad record."""
    empty_records: int = 0
    """Among `records`, those whose text is null or blank."""
    lacks_field: bool = False
    """Some of it is sound, and has no field of the wanted name."""
    place: int = 0
    """Where reading has come to: the first byte of the last block of text, or a row group."""
    next_record: int = 0
    """The number of the record that reading has come to."""

    def count_record(self) -> int:
        """Returns its number."""
        self.next_record += 1
        return self.next_record - 1

    def add(self, other: "Notes") -> None:
        """Takes in those of another part of the file."""
        self.warning = self.warning or other.warning
        self.reason = self.reason or other.reason
        self.lacks_field |= other.lacks_field
        self.records += other.records
        self.size += other.size
        self.bad_records += other.bad_records
        self.bad_size += other.bad_size
        self.empty_records += other.empty_records

    def accept(self, size: int) -> None:
        self.records += 1
        self.size += size

    def reject(self, reason: str, size: int) -> None:
        self.reason = self.reason or reason
        self.bad_records += 1
        self.bad_size += size
        if self.bad_records == _HOPELESS and not self.records:
            raise BadFileError(self.reason)


class Piece(NamedTuple):
    unit: bytes
    content: Any
    size: int
    """The raw bytes that it stands for."""
    starts_document: bool = True
    label: str | None = None
    record: int = WHOLE_FILE


class Decoder(ABC):
    batch_pieces: int
    """How many pieces `make` should get at once, unless they reach `batch_bytes` first."""
    batch_bytes = 64 << 20
    lead_in = 0
    """Bytes of plain text to read before a place, so that the pieces there are those that the whole file gives."""

    @abstractmethod
    def pieces(self, file: RawFile, notes: Notes) -> Iterator[Piece]:
        """Cuts a file into units. Raises `BadFileError`."""

    @abstractmethod
    def make(self, contents: list[Any]) -> list[list[Item] | BadFileError]:
        """The items of each unit."""

    def further_inputs(self) -> list[Any]:
        """What decides its items beside the settings and the tokenizer's files."""
        return []

    def loses_spelling(self) -> bool:
        """Whether its items do not give back the text as it was written, as with an uncased tokenizer."""
        return False

    def token_format(self) -> TokenFormat:
        """Of a decoder whose items are tokens."""
        raise NotImplementedError
