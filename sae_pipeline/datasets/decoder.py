"""What the dataset build needs from each kind of data."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sae_pipeline.datasets.chunks import Item
from sae_pipeline.errors import first_line
from sae_pipeline.store.listing import ListedFile


class BadFileError(Exception):
    """One file cannot be read. The message is the reason."""


class ReadFault(BadFileError):
    """The machine failed to read it, which says nothing about the file."""


def bad_file(error: Exception, verdict: str = "") -> BadFileError:
    """Decoders raise `OSError` too, but with no error number, or with that of a seek to a made-up offset."""
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return ReadFault(f"cannot be read ({error.strerror}); the next build tries again")
    return BadFileError(f"{verdict} ({first_line(error)})" if verdict else first_line(error))


class Piece(NamedTuple):
    unit: bytes
    content: Any
    size: int
    """The raw bytes that it stands for."""
    starts_document: bool = True


class Decoder(ABC):
    batch_pieces: int
    """How many pieces `make` should get at once."""

    @abstractmethod
    def pieces(self, file: ListedFile, path: Path, warnings: list[str]) -> Iterator[Piece]:
        """Cuts a file into units. Raises `BadFileError`."""

    @abstractmethod
    def make(self, contents: list[Any]) -> list[list[Item] | BadFileError]:
        """The items of each unit."""

    def details(self) -> dict[str, Any]:
        """Facts for the manifest that follow from the settings alone."""
        return {}
