"""All the documents of a study, numbered through its corpora, with what one reading of the raw files tells of them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.analysis.studies.corpus import Corpus
from sae_pipeline.analysis.studies.duplicates import SIGNATURE_SIZE, Signer, clusters_of, draws_of
from sae_pipeline.analysis.studies.question import Cells, Question, ask
from sae_pipeline.analysis.studies.values import as_text
from sae_pipeline.config.studies import FOLDER
from sae_pipeline.datasets.entries import Entry
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import units
from sae_pipeline.errors import DataError, suggest

_DOCUMENTS_AT_ONCE = 4096
_SAMPLED_FOR_BOILERPLATE = 1024
_ROWS_AT_ONCE = 1 << 17


class ColumnReader:
    """Collects one column, or each file's folder."""

    def __init__(self, column: str, where: str) -> None:
        self._column = column
        self._where = where
        self._cells = Cells()
        self._names: dict[str, None] = {}
        self._is_found = False

    def add(self, columns: Mapping[str, Any], folder: str | None) -> None:
        self._names |= dict.fromkeys(columns)
        # People capitalize a header.
        spellings = (name for name in (self._column, *columns) if name.casefold() == self._column.casefold())
        name = next((each for each in spellings if each in columns), None)
        self._is_found |= name is not None
        if name is None:
            self._cells.add((folder or "") if self._column == FOLDER else "")
        elif isinstance(columns[name], list | dict):
            raise DataError(f"{self._where}: {name!r} holds lists or objects. Choose a column with one value in a row.")
        else:
            self._cells.add(as_text(columns[name]))

    def question(self) -> Question:
        if not self._is_found and self._column != FOLDER:
            hint = suggest(self._column, self._names) if self._names else f"It has no other columns. Try `{FOLDER}`."
            raise DataError(f"{self._where}: the data has no column {self._column!r} beside the documents. {hint}")
        if not self._is_found and len(self._cells.distinct) < 2:
            raise DataError(f"{self._where}: the files are not in two or more subfolders. Put each group in its own.")
        return ask(self._cells, self._column, self._where, are_names=not self._is_found)


class Documents:
    def __init__(self, corpora: list[Corpus], by: str | None, where: str, runtime: Runtime) -> None:
        """With no `by`, the corpora are the groups."""
        self.corpora = corpora
        self._starts = units.starts(np.array(list(map(len, corpora))))
        self.row_counts = np.concatenate([each.row_counts for each in corpora])
        count = len(self.row_counts)
        self.lengths = np.zeros((count, 4), np.float32)
        """In characters, words, tokens and rows."""
        self.lengths[:, 2] = np.concatenate([each.tokens for each in corpora])
        self.lengths[:, 3] = self.row_counts

        signatures = np.zeros((count, SIGNATURE_SIZE), np.uint32)
        keys = np.zeros(count, np.uint64)
        signer = Signer(_own_words(entry) for _, entry in self.read(spread(count, _SAMPLED_FOR_BOILERPLATE)))
        column = ColumnReader(by or FOLDER, where)
        progress = Progress(runtime.log, "Reading", count, "documents")
        for number, entry in self.read(np.arange(count)):
            corpus, own = self.place(number)
            self.lengths[number, :2] = len(entry.text), len(entry.text.split())
            text = _own_words(entry) or corpus.dataset.table["id"][corpus.unit_of(own)].hex()
            signatures[number], keys[number] = signer.sign(text)
            if by:
                column.add(entry.columns, corpus.folder_of(own) if by == FOLDER else None)
            else:
                column.add({}, corpus.name)
            progress.advance(1)
        self.question = column.question()
        self.clusters = clusters_of(signatures)
        self.draws = draws_of(keys, self.clusters)

    def place(self, number: int) -> tuple[Corpus, int]:
        """A document's corpus, and its number there."""
        at = int(self._starts.searchsorted(number, "right")) - 1
        return self.corpora[at], number - int(self._starts[at])

    def _by_corpus(self, numbers: np.ndarray) -> Iterator[tuple[Corpus, int, np.ndarray]]:
        parts = np.split(numbers, numbers.searchsorted(self._starts[1:-1]))
        for corpus, start, part in zip(self.corpora, self._starts.tolist(), parts, strict=False):
            if len(part):
                yield corpus, start, part - start

    def read(self, numbers: Iterable[int] | np.ndarray) -> Iterator[tuple[int, Entry]]:
        """In order, and each once."""
        for corpus, start, own in self._by_corpus(np.unique(np.fromiter(numbers, np.int64))):
            yield from ((start + number, entry) for number, entry in corpus.read(own))

    def codes(self, sae: Sae, numbers: np.ndarray) -> Iterator[tuple[sparse.csr_array, np.ndarray]]:
        """As `Corpus.codes` gives them, for sorted numbers, some documents at a time."""
        for corpus, _, own in self._by_corpus(numbers):
            costs = corpus.row_counts[own].clip(_ROWS_AT_ONCE // _DOCUMENTS_AT_ONCE)
            for part in np.split(own, np.flatnonzero(np.diff(costs.cumsum() // _ROWS_AT_ONCE)) + 1):
                yield corpus.codes(sae, part)


def _own_words(entry: Entry) -> str:
    """Chats that share a long system prompt are no copies of each other."""
    if isinstance(entry.content, list) and isinstance(entry.content[0], dict):
        return " ".join(turn["content"] for turn in entry.content if turn["role"] != "system")
    return entry.text
