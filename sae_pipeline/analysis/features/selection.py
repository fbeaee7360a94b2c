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
_FEWEST_UNSEEN = 6
_PER_KIND_OF_MISS = 12
_LENT = 4
"""Each feature lends so many of its rows to its neighbours, as near misses."""


class Samples(NamedTuple):
    rows: np.ndarray
    activations: np.ndarray
    is_unseen: np.ndarray


class Selector:
    """A label is scored against near misses: rows like those that the feature fires on, where it does not."""

    def __init__(self, corpus: Corpus, neighbours: np.ndarray, word_of_row: np.ndarray) -> None:
        """`neighbours` is [latents, count]. `word_of_row` numbers each row's word, with 0 for a row without one."""
        self._corpus = corpus
        self._neighbours = neighbours
        self._word_of_row = word_of_row
        unseen = np.flatnonzero(corpus.is_unseen[corpus.context_of[: corpus.main_rows]])
        is_text = corpus.is_text[corpus.context_of[unseen]]
        contexts = corpus.context_of[unseen]
        self._text_rows = unseen[is_text]
        self._whole_items = np.unique(contexts[~is_text])
        self._rows_by_word = self._text_rows[np.argsort(word_of_row[self._text_rows], kind="stable")]
        self._sorted_words = word_of_row[self._rows_by_word]
        self._lent = np.full((len(neighbours), _LENT), -1)

    def lend(self, latent: int, rows: np.ndarray, values: np.ndarray) -> None:
        """Notes the feature's strongest unseen rows. Call it for every feature before the first `select`."""
        corpus = self._corpus
        contexts = corpus.context_of[rows]
        # Every feature has searched the main rows, so it is known there whether a neighbour fires.
        usable = (rows < corpus.main_rows) & corpus.is_unseen[contexts] & corpus.is_text[contexts]
        strongest = rows[usable][np.argsort(-values[usable], kind="stable")[:_LENT]]
        self._lent[latent, : len(strongest)] = strongest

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
            unseen = _strong(unseen, values, ranges)
            silent = self._text_misses(latent, rows, rows[peaks[:STRONGEST]], random) if len(unseen) else rows[:0]
        else:
            unseen, silent = self._picture_trials(unseen, kind, contexts, values, ranges, random)
        chosen = np.r_[seen, unseen]
        activations = np.r_[values[chosen], np.zeros(len(silent), np.float32)]
        samples = Samples(np.r_[rows[chosen], silent], activations, np.arange(len(activations)) >= len(seen))
        return np.concatenate(groups), numbers, samples

    def _text_misses(
        self, latent: int, rows: np.ndarray, strongest: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Rows where it does not fire: in turns, a neighbour's, one with the word of an example, and a random one."""
        if not len(self._text_rows):
            return rows[:0]
        lent = self._lent[self._neighbours[latent]].T.flatten()
        # One draw for each example, so these are few if the feature fires on its words wherever they stand.
        words = self._word_of_row[strongest]
        starts = np.searchsorted(self._sorted_words, words, "left")
        ends = np.searchsorted(self._sorted_words, words, "right")
        occurs = (ends > starts) & (words > 0)
        same_word = self._rows_by_word[random.integers(starts[occurs], ends[occurs])]
        anywhere = self._text_rows[random.integers(len(self._text_rows), size=8 * _PER_KIND_OF_MISS)]

        def silent(candidates: np.ndarray) -> np.ndarray:
            nearest = rows[np.searchsorted(rows, candidates).clip(max=len(rows) - 1)]
            return np.asarray(candidates[nearest != candidates][:_PER_KIND_OF_MISS])

        kinds = [silent(lent[lent >= 0]), silent(same_word), silent(anywhere)]
        turns = np.concatenate([np.arange(len(kind)) for kind in kinds])
        misses = np.concatenate(kinds)[np.argsort(turns, kind="stable")]
        return np.array(list(dict.fromkeys(misses.tolist())), rows.dtype)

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
        return _strong(peaks[~np.isin(peaks, weakest)], values, ranges), self._corpus.first_rows[silent]


def _strong(places: np.ndarray, values: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """A label describes the strong firings. The weak ones are mostly noise, which no label could tell."""
    in_upper_half = _in_turns(places[ranges[places] < len(RANGES) // 2], ranges, _UNSEEN)
    if len(in_upper_half) >= _FEWEST_UNSEEN:
        return in_upper_half
    return places[np.argsort(-values[places], kind="stable")[:_FEWEST_UNSEEN]]


def _in_turns(places: np.ndarray, ranges: np.ndarray, count: int) -> np.ndarray:
    """One from each range in turn, for as long as it has any. Most firings are weak, and would crowd out the rest."""
    places = places[np.argsort(ranges[places], kind="stable")]
    turns = np.arange(len(places)) - np.searchsorted(ranges[places], ranges[places])
    return places[np.argsort(turns, kind="stable")[:count]]
