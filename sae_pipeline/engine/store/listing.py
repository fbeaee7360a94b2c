"""The listing of raw files that a `files/` artifact holds."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.errors import DataError

LISTING = "files.jsonl"


class ListedFile(NamedTuple):
    root: str
    """The label of the folder that it lies in."""
    path: str
    size: int
    digest: str
    error: str = ""
    """Why it could not be read."""

    def locate(self, roots: dict[str, Path]) -> Path:
        if self.root not in roots:
            raise DataError(f"The listing is out of date: {self.root} left the project. Materialize '*'.")
        root = roots[self.root]
        return root if root.is_file() else root / self.path

    def confirm(self, path: Path) -> None:
        """Fails if the file is no longer what was listed, so that no result is filed under the wrong hash."""
        try:
            unchanged = digest_file(path) == self.digest
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            unchanged = False
        if not unchanged:
            raise ChangedFileError(f"{path} changed after it was listed. Once it has settled, materialize '*' again.")


class ChangedFileError(DataError):
    """Not a bad file: the next run will read it."""


def write_lines(path: Path, records: Iterable[Any]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def read_lines(path: Path) -> Iterator[Any]:
    with path.open() as file:
        yield from map(json.loads, file)


def read_listing(files: Artifact) -> Iterator[ListedFile]:
    return (ListedFile(**record) for record in read_lines(files.checked(LISTING)))
