"""What the dataset build needs from each kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sae_pipeline.datasets.chunks import Item
from sae_pipeline.store.listing import ListedFile


class BadFileError(Exception):
    """One file cannot be read. The message is the reason."""


class Piece(NamedTuple):
    unit: bytes
    content: Any
    size: int
    """The raw bytes that it stands for."""
    starts_document: bool = True


class Maker(ABC):
    batch_pieces: int
    """How many pieces `make` should get at once."""

    @abstractmethod
    def pieces(self, file: ListedFile, path: Path, warnings: list[str]) -> Iterator[Piece]:
        """Cuts a file into units. Raises `BadFileError`."""

    @abstractmethod
    def make(self, contents: list[Any]) -> list[list[Item] | BadFileError]:
        """The items of each unit."""

    def details(self) -> dict[str, Any]:
        """Facts for the manifest that follow from the recipe alone."""
        return {}
