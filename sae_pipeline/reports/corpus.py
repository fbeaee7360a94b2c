"""The rows that a report draws on, grouped into the windows or pictures that examples show."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.evaluation.coding import spread
from sae_pipeline.evaluation.reconstruction import Source
from sae_pipeline.evaluation.tracing import TracedRows
from sae_pipeline.models.tokens import read_passage, read_token

_MOST_PICTURES = 8192


@dataclass
class Part:
    """Whole units from one split of one source."""

    source: str
    rows: Activations
    indexes: np.ndarray
    trace: TracedRows | None
    split: str


class Corpus:
    """An example is one item at one timestep. Rows are numbered through the parts in order."""

    def __init__(self, sources: dict[str, Source], traces: dict[str, TracedRows | None], most_rows: int) -> None:
        self.parts = [
            part
            for name, source in sources.items()
            for part in _parts(name, source, traces[name], max(round(most_rows * source.share), 1))
        ]
        self.tokenizers = {
            name: _tokenizer(o) for name, o in traces.items() if o and o.batcher.spec.modality.has_tokens
        }
        keys = []
        for number, part in enumerate(self.parts):
            unit, where = part.rows.places(part.indexes)
            keys.append(np.column_stack([np.full(len(unit), number), unit, where, part.indexes]))
        table = np.concatenate(keys)
        opens = np.r_[True, np.diff(table[:, [0, 1, 2, 4]], axis=0).any(1)]
        self.example_of, self.position_of = np.cumsum(opens) - 1, table[:, 3]
        self._examples = table[opens]
        self._windows = lru_cache(4)(self._read_windows)
        words: dict[str, int] = {}
        self.word_of = np.array([words.setdefault(word, len(words)) for word in self._words(table)])
        self.words = list(words)
        """What each row is searched by: its token, or its picture's label."""

    def _words(self, table: np.ndarray) -> Any:
        label, last = "", None
        for number, unit, item, position, _, index in table.tolist():
            part = self.parts[number]
            if part.source in self.tokenizers:
                pieces = self._windows(number, unit)[item] if position >= 0 else []
                yield next((piece for piece in pieces[position : position + 8] if piece), "")
                continue
            if last != (number, unit):
                label, last = part.rows.origin(index).label or "", (number, unit)
            yield label

    def _read_windows(self, number: int, unit: int) -> list[list[str]]:
        """The passage is decoded as a whole, so that a character split between two windows survives."""
        part = self.parts[number]
        assert part.trace is not None
        tokenizer, text = self.tokenizers[part.source], part.trace.batcher.spec.text
        before, after = ([read_token(tokenizer, token) for token in text[key]] for key in ("prefix", "suffix"))
        dataset = part.trace.batcher.dataset
        stored = map(dataset.modality.token_ids, dataset.items(part.trace.numbers[part.split][unit]))
        bodies = [window[len(before) : len(window) - len(after)].tolist() for window in stored]
        pieces, windows, start = read_passage(tokenizer, [token for body in bodies for token in body]), [], 0
        for body in bodies:
            own = pieces[start : (start := start + len(body))]
            own[-1] = own[-1] or next((piece for piece in pieces[start : start + 8] if piece), "")
            windows.append([*before, *own, *after])
        return windows

    def describe(self, example: int) -> dict[str, Any]:
        number, unit, item, _, _, index = self._examples[example].tolist()
        part = self.parts[number]
        place = part.rows.origin(index)
        found: dict[str, Any] = {
            "path": place.path,
            "item": place.item,
            "split": part.split,
            "timestep": place.timestep,
        }
        if part.trace is None:
            return found
        batcher, layout = part.trace.batcher, part.trace.provenance.layout
        (stored,) = batcher.dataset.items(part.trace.numbers[part.split][unit], item, 1)
        found |= batcher.spec.modality.shown(stored, batcher.spec)
        if part.source in self.tokenizers:
            return found | {"tokens": self._windows(number, unit)[item]}
        whole = batcher.spec.config.positions in ("class", "pooled")
        return found | {"grid": 0 if whole else layout.grid, "leading": layout.leading}


def _parts(name: str, source: Source, trace: TracedRows | None, most_rows: int) -> list[Part]:
    """Held-out rows first, and training rows if there is room."""
    parts, pictures = [], _MOST_PICTURES if trace and trace.batcher.spec.modality.has_pictures else most_rows
    for split, rows in (("val", source.held_out), ("train", source.train))[source.held_out is source.train :]:
        starts = rows.unit_starts
        units = spread(len(starts) - 1, min(-(-most_rows * (len(starts) - 1) // len(rows)), pictures))
        if len(units):
            runs = [np.arange(starts[unit], min(starts[unit + 1], starts[unit] + most_rows)) for unit in units]
            parts.append(Part(name, rows, np.concatenate(runs)[:most_rows], trace, split))
            most_rows, pictures = most_rows - len(parts[-1].indexes), pictures - len(units)
    return parts


def _tokenizer(trace: TracedRows) -> Any:
    return trace.batcher.spec.pretrained_tokenizer().tokenizer()
