"""Choosing among the rows that one feature fires on: examples to show, and samples to label it by."""

from typing import NamedTuple

import numpy as np

from sae_pipeline.analysis.features.corpus import Corpus

RANGES = ((0.75, 1.0), (0.5, 0.75), (0.25, 0.5), (0.0, 0.25))
"""As shares of the feature's largest activation. Group 0 is the strongest examples, and the others are these."""
STRONGEST = 12
_PER_RANGE = 3
_SEEN = 64
_UNSEEN = 24


class Samples(NamedTuple):
    rows: np.ndarray
    activations: np.ndarray
    is_unseen: np.ndarray


class Selector:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        unseen = np.flatnonzero(corpus.is_unseen[corpus.context_of[: corpus.main_rows]])
        is_text = corpus.is_text[corpus.context_of[unseen]]
        contexts = corpus.context_of[unseen]
        self._text_rows = unseen[is_text]
        self._whole_items = np.unique(contexts[~is_text])

    def select(self, latent: int, rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, Samples]:
        """The examples, as places in `rows`, the group of each, and the samples."""
        corpus = self._corpus
        random = np.random.default_rng(latent)
        contexts = corpus.context_of[rows]
        ranges = np.minimum((4 - 4 * values / values.max()).astype(int), 3)
        by_strength = np.argsort(-values, kind="stable")
        peaks = by_strength[np.sort(np.unique(contexts[by_strength], return_index=True)[1])]
        is_peak = np.zeros(len(rows), bool)
        is_peak[peaks] = True
        # A picture is shown whole, so only its peak says how strong it is.
        shuffled = random.permutation(np.flatnonzero(is_peak | corpus.is_text[contexts]))
        rest = shuffled[~np.isin(shuffled, peaks[:STRONGEST], kind="table")]
        rest = rest[np.argsort(~is_peak[rest], kind="stable")]
        groups = [peaks[:STRONGEST], *(rest[ranges[rest] == number][:_PER_RANGE] for number in range(len(RANGES)))]
        numbers = np.repeat(np.arange(len(groups)), [len(group) for group in groups])

        # A label is of one kind of data: that which the feature is strongest on.
        kinds = corpus.kind_of[contexts]
        kind = int(np.bincount(kinds, values**2).argmax())
        alike = shuffled[kinds[shuffled] == kind]
        is_text = bool(corpus.is_text[contexts[alike[0]]])
        is_unseen = corpus.is_unseen[contexts[alike]]
        seen = _in_turns(alike[~is_unseen], ranges, _SEEN)
        unseen = alike[is_unseen]
        if is_text:
            unseen = _in_turns(unseen, ranges, _UNSEEN)
            if len(unseen) and len(self._text_rows):
                silent = self._text_rows[random.integers(len(self._text_rows), size=4 * _UNSEEN)]
            else:
                silent = rows[:0]
            silent = silent[rows[np.searchsorted(rows, silent).clip(max=len(rows) - 1)] != silent][:_UNSEEN]
        else:
            unseen, silent = self._picture_trials(unseen, kind, contexts, values, ranges, random)
        chosen = np.r_[seen, unseen]
        activations = np.r_[values[chosen], np.zeros(len(silent), np.float32)]
        samples = Samples(np.r_[rows[chosen], silent], activations, np.arange(len(activations)) >= len(seen))
        return np.concatenate(groups), numbers, samples

    def _picture_trials(
        self,
        peaks: np.ndarray,
        kind: int,
        contexts: np.ndarray,
        values: np.ndarray,
        ranges: np.ndarray,
        random: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Many features fire somewhere in nearly every picture. Then the weakest third count as silent."""
        pictures = self._whole_items[self._corpus.kind_of[self._whole_items] == kind]
        silent = np.setdiff1d(pictures, contexts[peaks], assume_unique=True)
        weakest = peaks[np.argsort(values[peaks])[: max(len(pictures) // 3 - len(silent), 0)]]
        silent = random.permutation(np.r_[silent, contexts[weakest]])[:_UNSEEN]
        return _in_turns(peaks[~np.isin(peaks, weakest)], ranges, _UNSEEN), self._corpus.first_rows[silent]


def _in_turns(places: np.ndarray, ranges: np.ndarray, count: int) -> np.ndarray:
    """One from each range in turn, for as long as it has any. Most firings are weak, and would crowd out the rest."""
    places = places[np.argsort(ranges[places], kind="stable")]
    turns = np.arange(len(places)) - np.searchsorted(ranges[places], ranges[places])
    return places[np.argsort(turns, kind="stable")[:count]]
