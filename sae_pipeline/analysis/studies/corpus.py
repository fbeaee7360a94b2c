"""The documents of one corpus that have stored rows: their raw records, and their codes."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, cast

import numpy as np
from scipy import sparse

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import encode_rows
from sae_pipeline.config.datasets import Dataset
from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.entries import Entry, entries
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.datasets.splits import Splits
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.files.raw_file import RawFolder
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.listing import ListedFile
from sae_pipeline.engine.store.records import WHOLE_FILE, RecordIndex
from sae_pipeline.errors import DataError


class Corpus:
    """Documents are numbered in the order of their files and records. Copies count apart."""

    def __init__(
        self,
        name: str,
        config: Dataset,
        folder: RawFolder,
        listing: list[ListedFile],
        dataset: DatasetUnits,
        rows: Activations,
    ) -> None:
        self.name = name
        self.config = config
        self.dataset = dataset
        self._folder = folder
        self._rows = rows
        self._splits = Splits(config, listing)
        everything = dataset.origins.records
        assert everything is not None
        listed = {(file.root, file.path): file for file in listing}
        self._files = [listed[root, path] for root, path in everything.files]

        stored = units.find(rows.unit_table["id"], dataset.table["id"])
        index = RecordIndex(everything.table[stored[everything.table["unit"]] >= 0], everything.files)
        self._stored_units = stored[index.table["unit"]]
        self._bounds = np.r_[np.flatnonzero(index.opens_record), len(index.table)]
        self._documents = index.table[index.opens_record]
        self.without_rows = int(everything.opens_record.sum()) - len(self)
        """The documents that a cap on the rows has left out."""
        self.tokens = np.add.reduceat(dataset.sizes[index.table["unit"]], self._bounds[:-1])
        self.row_counts = np.add.reduceat(np.diff(rows.unit_starts)[self._stored_units], self._bounds[:-1])
        if (self._documents["record"] < WHOLE_FILE).any():
            raise DataError(
                f"datasets.{dataset.artifact.manifest.key.partition('/')[2]} was read from the middle of remote JSON "
                "Lines, so its records are not known. Remove the cap, or download the files."
            )

    def __len__(self) -> int:
        return len(self._documents)

    def file_of(self, document: int) -> ListedFile:
        return self._files[int(self._documents["file"][document])]

    def folder_of(self, document: int) -> str | None:
        """The first subfolder on its path, after any that names a split."""
        return self._splits.published.label_of(self.file_of(document).path)

    def unit_of(self, document: int) -> int:
        """Its first, in the dataset."""
        return int(self._documents["unit"][document])

    def read(self, wanted: np.ndarray) -> Iterator[tuple[int, Entry]]:
        """For sorted numbers. A file is read only as far as the last record that is wanted."""
        files = self._documents["file"][wanted]
        runs = np.split(wanted, np.flatnonzero(np.diff(files)) + 1) if len(wanted) else []
        listed = (self.file_of(own[0]) for own in runs)
        for own, file in zip(runs, self._folder.fetched(listed, lambda file: True), strict=True):
            try:
                with closing(cast(Any, entries(file, self.config, Notes()))) as found:
                    for document, record in zip(own.tolist(), self._documents["record"][own].tolist(), strict=True):
                        entry = next((each for each in found if each.record == record), None)
                        if entry is None:
                            raise BadFileError(f"its record {record} is gone")
                        yield document, entry
            except BadFileError as error:
                file.confirm()
                raise DataError(f"{file}: {error}. Correct the file, and materialize '*'.") from None
            file.confirm()

    def codes(self, sae: Sae, documents: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """Each document's largest code of each latent, and its mean row."""
        entry_numbers = _ranges(self._bounds[documents], self._bounds[documents + 1])
        stored = self._stored_units[entry_numbers]
        indexes = _ranges(self._rows.unit_starts[stored], self._rows.unit_starts[stored + 1])
        owner_of = np.repeat(np.arange(len(documents)), self.row_counts[documents])
        sums = np.zeros((len(documents), 0), np.float32)
        parts = []
        for coded in encode_rows(sae, self._rows, indexes):
            owners = owner_of[coded.start : coded.start + len(coded.x)]
            keys = owners[coded.pattern.rows.cpu().numpy()] * sae.latents + coded.pattern.latents.cpu().numpy()
            parts.append(_largest_by_key(keys, coded.values.abs().cpu().numpy()))
            sums = sums if sums.size else np.zeros((len(documents), coded.x.shape[1]), np.float32)
            present, firsts = np.unique(owners, return_index=True)
            sums[present] += np.add.reduceat(coded.x.cpu().numpy(), firsts)
        keys, values = _largest_by_key(*map(np.concatenate, zip(*parts, strict=True)))
        codes = sparse.csr_array((values, np.divmod(keys, sae.latents)), (len(documents), sae.latents))
        return codes, sums / self.row_counts[documents, None].astype(np.float32)


def _ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """All of them, one after another."""
    counts = ends - starts
    return np.asarray(np.repeat(starts - units.starts(counts)[:-1], counts) + np.arange(counts.sum()))


def _largest_by_key(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, key_of = np.unique(keys, return_inverse=True)
    largest = np.zeros(len(distinct), np.float32)
    np.maximum.at(largest, key_of, values)
    return distinct, largest
