"""Ways to say what some words share: the words themselves, a piece of them, a theme, or a shape."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sae_pipeline.analysis.features.words import is_content_word
from sae_pipeline.analysis.labels.text.places import Background, Word
from sae_pipeline.analysis.labels.text.themes import Themes

MOST_LISTED = 4
_LEAST_SHARE = 0.085
"""Of the examples' weight, for a further word or piece to be listed."""
_LEAST_COSINE_IN_THEME = 0.4
# What a description must cover beyond another to be chosen over it, since it is longer or says less.
_COST_OF_FURTHER_WORD = 0.05
_COST_OF_PIECE = 0.1
_COST_OF_THEME = 0.15
_COST_OF_SHAPE = 0.3
_ENDINGS = ("ing", "ed", "ly", "tion", "tions", "est", "ness", "ity", "ous", "ment", "ble", "ive", "ism", "ic")
_SPECIAL_TOKEN = re.compile(r"<\S+>|\[[A-Z]+\]")


class WordGroup(NamedTuple):
    text: str
    fits: Callable[[Sequence[Word]], np.ndarray]
    """From 0 to 1, for each word."""
    gain: float
    """The share of the examples that it covers, less its share of any text, and less its cost."""


def quoted(terms: Iterable[str]) -> str:
    return ", ".join(json.dumps(term, ensure_ascii=False) for term in terms)


def _with_or(terms: Sequence[str]) -> str:
    return " or ".join(filter(None, [quoted(terms[:-1]), quoted(terms[-1:])]))


def is_special_token(word: str) -> bool:
    return _SPECIAL_TOKEN.fullmatch(word) is not None


def _by_test(test: Callable[[Word], bool]) -> Callable[[Sequence[Word]], np.ndarray]:
    return lambda words: np.array(list(map(test, words)), float)


class Words:
    """One word of each example, with the examples' weights, which add up to one."""

    def __init__(self, words: Sequence[Word], weights: np.ndarray, background: Background) -> None:
        self._words = words
        self._weights = weights
        self._background = background
        self._shares = self._shares_of(word.text for word in words)
        self._counts = Counter(word.text for word in words)
        self.are_absent = not self._shares

    def _shares_of(self, keys: Iterable[str]) -> dict[str, float]:
        """The largest first, and without the empty key."""
        shares: dict[str, float] = {}
        for key, weight in zip(keys, self._weights.tolist(), strict=True):
            if key:
                shares[key] = shares.get(key, 0) + weight
        return dict(sorted(shares.items(), key=lambda pair: -pair[1]))

    def _covered(self, test: Callable[[Word], bool]) -> float:
        return float(self._weights @ _by_test(test)(self._words))

    def _written(self, texts: Iterable[str]) -> list[str]:
        """Each as the examples most often write it."""
        forms = (Counter(word.written for word in self._words if word.text == text) for text in texts)
        return [own.most_common(1)[0][0] for own in forms]

    def best(self, themes: Themes | None, *, is_fired_on: bool) -> WordGroup | None:
        """None if no example has a word here. Only the words that a feature fires on have pieces, or a theme's name."""
        if self.are_absent:
            return None
        groups = [self.named(), *self._shapes()]
        groups += self._pieces() if is_fired_on else []
        groups += self._theme(themes, is_fired_on) if themes else []
        return max(groups, key=lambda group: group.gain)

    def has(self, text: str) -> bool:
        return text in self._shares

    def mixed(self) -> WordGroup:
        """For words that share nothing."""
        texts = list(self._shares)[:3]
        text = f"mixed words such as {quoted(self._written(texts))}"
        return WordGroup(text, _by_test(lambda word: word.text in texts), 0.0)

    def named(self, first: str | None = None, most: int = MOST_LISTED) -> WordGroup:
        """The commonest words, or `first` and those that are common beside it."""
        first = first or next(iter(self._shares))
        further = [text for text, share in self._shares.items() if share >= _LEAST_SHARE and self._counts[text] > 1]
        texts = list(dict.fromkeys([first, *further]))[:most]
        gains = [self._shares[text] - self._background.share_of_tokens(text) for text in texts]
        gain = sum(gains) - _COST_OF_FURTHER_WORD * (len(texts) - 1)
        return WordGroup(_with_or(self._written(texts)), _by_test(lambda word: word.text in texts), gain)

    def _pieces(self) -> Iterator[WordGroup]:
        """Tokens that are part of many different words."""
        shares = self._shares_of(word.token if word.token != word.text else "" for word in self._words)
        if not shares:
            return
        first = next(iter(shares))
        pieces = [piece for piece, share in shares.items() if piece == first or share >= 2 * _LEAST_SHARE][:3]

        def has_piece(word: Word) -> bool:
            return any(word.token == piece or (len(piece) > 1 and word.token.startswith(piece)) for piece in pieces)

        whole = [word for word in self._words if word.token in pieces and word.token != word.text]
        instances = list(dict.fromkeys(word.text for word in whole))
        if len(instances) < 3:
            return
        if np.mean([word.text.startswith(word.token) for word in whole]) >= 0.75:
            where = "at the start of"
        elif np.mean([word.text.endswith(word.token) for word in whole]) >= 0.75:
            where = "at the end of"
        else:
            where = "inside"
        if self._covered(lambda word: word.text in pieces) >= 2 * _LEAST_SHARE:
            where = f"alone or {where}"
        text = f"{_with_or(pieces)} {where} words such as {quoted(self._written(instances[:2]))}"
        yield WordGroup(text, _by_test(has_piece), self._covered(has_piece) - _COST_OF_PIECE)

    def _theme(self, themes: Themes, with_name: bool) -> Iterator[WordGroup]:
        members = themes.members({text: share for text, share in self._shares.items() if is_content_word(text)})
        if len(members) < 3:
            return
        listed = without_inflections(members)[:MOST_LISTED]
        kind = themes.kind_of(members[: 3 * MOST_LISTED], listed)
        vectors = np.vstack([themes.vectors(listed), themes.mean(listed)])

        def fits(words: Sequence[Word]) -> np.ndarray:
            cosines = (themes.vectors(word.text for word in words) @ vectors.T).max(1)
            return np.asarray(cosines * (cosines >= _LEAST_COSINE_IN_THEME)).clip(max=1)

        written = quoted(self._written(listed))
        text = f"{kind}: {written}" if kind and with_name else f"words like {written}"
        # A list of its own words would cover those, so a theme is chosen for the others that it covers.
        covered = float(self._weights @ (fits(self._words) > 0))
        yield WordGroup(text, fits, covered - (_COST_OF_FURTHER_WORD if kind else _COST_OF_THEME))

    def _shapes(self) -> Iterator[WordGroup]:
        shares = defaultdict[str, float](float)
        for word, weight in zip(self._words, self._weights.tolist(), strict=True):
            for shape in _shapes_of(word.written):
                shares[shape] += weight
        for shape, share in shares.items():
            if share > _COST_OF_SHAPE:
                test = _has_shape(shape)
                instances = list(dict.fromkeys(word.written for word in self._words if test(word)))[:3]
                cost = _COST_OF_SHAPE * (1.5 if shape in _COMMON_SHAPES else 0.7)
                yield WordGroup(f"{shape} such as {quoted(instances)}", _by_test(test), share - cost)


_COMMON_SHAPES = ("capitalized words", "punctuation")


def _has_shape(shape: str) -> Callable[[Word], bool]:
    return lambda word: shape in _shapes_of(word.written)


@lru_cache(1 << 16)
def _shapes_of(word: str) -> list[str]:
    if word.isdigit():
        is_year = len(word) == 4 and word[:2] in ("15", "16", "17", "18", "19", "20")
        return ["years", "numbers"] if is_year else ["numbers"]
    if not word.isalnum():
        return ["punctuation"] if word.strip() and not is_special_token(word) else []
    shapes = [f"words ending in -{end}" for end in _ENDINGS if word.endswith(end) and len(word) > len(end) + 2]
    if word.isupper() and len(word) > 1:
        shapes.append("words in capitals")
    elif word[0].isupper():
        shapes.append("capitalized words")
    return shapes


def without_inflections(terms: Sequence[str]) -> list[str]:
    """Of `look`, `looks` and `looked`, only the first, so that a short list says more."""
    stems: dict[str, str] = {}
    for term in terms:
        stems.setdefault(re.sub(r"(?<=\w{3})(ing|ed|es|e|s)$", "", term), term)
    return list(stems.values())
