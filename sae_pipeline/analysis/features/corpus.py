"""The rows that examples are drawn from, grouped into contexts: a window, or a picture at one timestep."""

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.models.positions import POOLED
from sae_pipeline.models.tokens import read_as_written, read_token

_UNSEEN_EVERY = 3
_MOST_TOKENS_SHOWN = 2048
"""Of a document that gives one row."""


@dataclass
class Part:
    """Whole units from one split of one source."""

    source: str
    rows: Activations
    indexes: np.ndarray
    trace: TracedRows | None
    split: str
    judged_as: Source


class Corpus:
    """Rows are numbered through the parts in order: the main ones, and then those that only rare features search."""

    def __init__(
        self, sources: dict[str, Source], traces: dict[str, TracedRows | None], main_rows: int, rare_rows: int
    ) -> None:
        self.sources = sources
        self.main: list[Part] = []
        self.further: list[Part] = []
        for name, source in sources.items():
            own = _parts(name, source, traces[name], max(round(main_rows * source.share), 1), [])
            self.main += own
            self.further += _parts(name, source, traces[name], round(rare_rows * source.share), own)
        self.parts = [*self.main, *self.further]
        self.main_rows = sum(len(part.indexes) for part in self.main)
        self.tokenizers = {
            name: trace.batcher.spec.pretrained_tokenizer().tokenizer()
            for name, trace in traces.items()
            if trace and trace.batcher.spec.modality.has_tokens
        }
        keys = []
        for number, part in enumerate(self.parts):
            unit, where = part.rows.places(part.indexes)
            if part.trace and part.trace.batcher.spec.takes_documents:
                where[:, 1] = POOLED  # a class token also stands for its whole document
            keys.append(np.column_stack([np.full(len(unit), number), unit, where, part.indexes]))
        table = np.concatenate(keys)
        opens = np.r_[True, np.diff(table[:, [0, 1, 2, 4]], axis=0).any(1)]
        self.context_of = np.cumsum(opens) - 1
        self.position_of = table[:, 3].astype(np.int32)
        self.first_rows = np.r_[np.flatnonzero(opens), len(table)]
        self._contexts = table[opens]
        items = np.cumsum(np.r_[True, np.diff(self._contexts[:, :3], axis=0).any(1)])
        self.is_unseen = items % _UNSEEN_EVERY == 0
        """By context: whether it is kept from whoever writes a label, in order to score that."""
        self.is_text = np.array([part.source in self.tokenizers for part in self.parts])[self._contexts[:, 0]]
        kinds = [part.trace.batcher.spec.kind if part.trace else "imported" for part in self.parts]
        kinds = [
            "text" if part.source in self.tokenizers else kind for part, kind in zip(self.parts, kinds, strict=True)
        ]
        self.kind_of = np.unique(kinds, return_inverse=True)[1][self._contexts[:, 0]]
        """By context: one number for each of text, pictures, prompts and imported rows."""
        self._windows = lru_cache(4)(self._read_windows)

    def _read_windows(self, number: int, unit: int) -> list[list[str]]:
        """The passage is decoded as a whole, so that a character split between two windows survives."""
        part = self.parts[number]
        assert part.trace is not None
        tokenizer = self.tokenizers[part.source]
        text = part.trace.batcher.spec.text
        before, after = ([read_token(tokenizer, token) for token in text[key]] for key in ("prefix", "suffix"))
        dataset = part.trace.batcher.dataset
        stored = map(dataset.modality.token_ids, dataset.items(part.trace.numbers[part.split][unit]))
        bodies = [window[len(before) : len(window) - len(after)].tolist() for window in stored]
        written = dataset.written(part.trace.numbers[part.split][unit])
        if part.trace.batcher.spec.takes_documents:
            pieces = read_as_written(tokenizer, bodies[0][:_MOST_TOKENS_SHOWN], written[: 32 * _MOST_TOKENS_SHOWN])
            pieces += [" …"] * (len(bodies[0]) > _MOST_TOKENS_SHOWN)
            return [list(map(sys.intern, pieces))]
        pieces = read_as_written(tokenizer, [token for body in bodies for token in body], written)
        windows = []
        start = 0
        for body in bodies:
            own = pieces[start : start + len(body)]
            start += len(body)
            own[-1] = own[-1] or next((piece for piece in pieces[start : start + 8] if piece), "")
            windows.append([*before, *map(sys.intern, own), *after])
        return windows

    def describe(self, context: int, *, whole: bool) -> dict[str, Any]:
        """Only the whole description has a picture. Ask for contexts in order."""
        number, unit, item, _, _, index = self._contexts[context].tolist()
        part = self.parts[number]
        place = part.rows.origin(index)
        found: dict[str, Any] = {"context": context, "source": part.source, "path": _plain(place.path)}
        found |= {"item": place.item, "split": part.split, "timestep": place.timestep, "class": _plain(place.label)}
        found |= {"record": place.record, "copies": len(place.copies)}
        if part.trace is None:
            return found
        batcher = part.trace.batcher
        layout = part.trace.provenance.layout
        if whole or not batcher.spec.modality.has_pictures:
            (stored,) = batcher.dataset.items(part.trace.numbers[part.split][unit], item, 1)
            found |= batcher.spec.modality.shown(stored, batcher.spec)
        if part.source in self.tokenizers:
            return found | {"tokens": self._windows(number, unit)[item]}
        is_pooled = batcher.spec.config.positions in ("class", "pooled")
        return found | {"grid": 0 if is_pooled else layout.grid, "leading": layout.leading}


def _plain(text: str | None) -> str | None:
    """File names need not be valid Unicode, and Parquet must be."""
    return text and text.encode("utf-8", "backslashreplace").decode()


def _parts(name: str, source: Source, trace: TracedRows | None, most_rows: int, taken: list[Part]) -> list[Part]:
    """Held-out rows first, and training rows if there is room, from the units that are not taken."""
    parts = []
    pictures = (trace and trace.batcher.spec.modality.most_examined_items) or most_rows
    for split, rows in (("val", source.held_out), ("train", source.train))[source.held_out is source.train :]:
        starts = rows.unit_starts
        used = [part.indexes for part in taken if part.split == split]
        free = np.flatnonzero(~np.isin(starts[:-1], used[0] if used else []))
        units = free[spread(len(free), min(-(-most_rows * (len(starts) - 1) // len(rows)), pictures))]
        if len(units):
            runs = [np.arange(starts[unit], min(starts[unit + 1], starts[unit] + most_rows)) for unit in units]
            parts.append(Part(name, rows, np.concatenate(runs)[:most_rows], trace, split, source))
            most_rows = most_rows - len(parts[-1].indexes)
            pictures = pictures - len(units)
    return parts
