"""A dataset of text by document, for the sets that take one row from each."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.datasets.caps import ORDER
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.details import TokenFormat
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.records import WHOLE_FILE, RecordIndex

_MOST_TOKENS_OF_FILE = 16_384
"""A longer plain file, such as a book, is too much for one row. Each of its passages counts as a document."""


def units_for(config: HarvestedSet, dataset: Artifact) -> DatasetUnits:
    """The dataset as that set reads it."""
    if config.takes_documents(dataset.manifest.config["kind"]):
        return DatasetDocuments(dataset)
    return DatasetUnits(dataset)


class DatasetDocuments(DatasetUnits):
    """Each unit is a document. Its one item has all its tokens, between one pair of special tokens."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self._passages = DatasetUnits(artifact)
        self._frame = TokenFormat.of(artifact)
        index = self._passages.origins.records
        if index:
            self._read = index.table["unit"]
            opens = index.opens_record | self._are_in_long_files(index)
        else:
            self._read = np.arange(len(self.table))
            opens = np.ones(len(self.table), bool)
        self._bounds = np.r_[np.flatnonzero(opens), len(opens)]
        """Where each document, copies included, starts among the passages that were read."""
        self._is_one_window = self._totals(self._passages.table["count"]) == 1

        ids, self._kept, unit_of = np.unique(self._ids(), return_index=True, return_inverse=True)
        self._first_passages = self._read[self._bounds[self._kept]]
        self.table = self._passages.table[self._first_passages]
        self.table["id"] = ids
        self.table["count"] = 1
        self.origins.table = self._passages.origins.table[self._first_passages]
        if index:
            entries = index.table[opens]
            entries["unit"] = unit_of
            self.origins.records = RecordIndex(entries, index.files)

    def _are_in_long_files(self, index: RecordIndex) -> NDArray[np.bool_]:
        files = index.table["file"]
        tokens = np.bincount(files, self._passages.sizes[self._read])
        return np.asarray((index.table["record"] == WHOLE_FILE) & (tokens[files] > _MOST_TOKENS_OF_FILE))

    def _totals(self, by_passage: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.add.reduceat(by_passage[self._read], self._bounds[:-1])

    def _ids(self) -> units.Ids:
        """A document of one window has the id of its passage. Any document is in the split of its first passage."""
        passage_ids = self._passages.table["id"][self._read]
        ids: units.Ids = passage_ids[self._bounds[:-1]]
        for document in np.flatnonzero(~self._is_one_window).tolist():
            joined = passage_ids[self._bounds[document] : self._bounds[document + 1]].tobytes()
            ids[document] = units.unit_id(joined)[:8] + joined[8:16]
        return ids

    def _passages_of(self, unit: int) -> list[int]:
        document = self._kept[unit]
        return list(self._read[self._bounds[document] : self._bounds[document + 1]].tolist())

    def items(self, unit: int, first: int = 0, count: int | None = None) -> list[Item]:
        prefix = self._frame.prefix
        suffix = self._frame.suffix
        windows = (window for passage in self._passages_of(unit) for window in self._passages.items(passage))
        bodies = [window[len(prefix) : len(window) - len(suffix)] for window in windows]
        return [np.concatenate([prefix, *bodies, suffix]).astype(np.int32)]

    def items_at(self, numbers: NDArray[np.int64], places: NDArray[np.int64]) -> list[Item]:
        found = self._passages.items_at(self._first_passages[numbers], places)
        for at in np.flatnonzero(~self._is_one_window[self._kept[numbers]]).tolist():
            (found[at],) = self.items(numbers[at])
        return found

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return self._totals(self._passages.sizes)[self._kept]

    def order(self) -> units.Table:
        order = np.zeros(len(self.table), ORDER)
        order["rank"] = self._passages.order()["rank"][self._first_passages]
        order["size"] = self.sizes
        return order

    def written(self, unit: int) -> str:
        return "".join(map(self._passages.written, self._passages_of(unit)))
