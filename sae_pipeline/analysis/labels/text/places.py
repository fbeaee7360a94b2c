"""What stands at a place in a text, and around it."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from sae_pipeline.analysis.features.words import is_content_word, whole_tokens, words_of
from sae_pipeline.analysis.labels.samples import Spots

_TOKENS_BEFORE = 24
_TOKENS_AFTER = 8
_MOST_BACKGROUND_CONTEXTS = 8192


class Word(NamedTuple):
    text: str
    """In lower case, or empty where there is none."""
    written: str
    token: str
    """The part of it that the feature fires on, in lower case."""


NO_WORD = Word("", "", "")


class Place(NamedTuple):
    """A row that stands for a whole text has only `nearby`."""

    word: Word
    previous: Word
    following: Word
    nearby: frozenset[str]
    """The content words around it, and each two of them that stand together."""
    role: str | None


class Clause(NamedTuple):
    """One thing that a label says of places."""

    text: str
    fits: Callable[[Sequence[Place]], np.ndarray]
    """From 0 to 1, for each place."""
    gain: float
    """The share of the examples that it covers, less its share of any text."""


class _Text(NamedTuple):
    words: list[Word]
    """One for each token."""
    starts: list[int]
    """For each token, where its word starts."""
    terms: list[tuple[str, ...]]
    """For each token, the content word that starts there, and the phrase that this word ends."""


class Places:
    def __init__(self, contexts: Mapping[int, dict[str, Any]]) -> None:
        self._contexts = contexts
        self._text = lru_cache(1 << 13)(self._read)
        self.at = lru_cache(1 << 16)(self._at)

    def _read(self, context: int) -> _Text:
        record = self._contexts[context]
        tokens = record["tokens"] or re.findall(r"\s*(?:\w+|\S)", record["prompt"])
        whole = whole_tokens(tokens)
        words = [
            Word(word.lower(), word, token.strip(" ").lower() or token)
            for word, token in zip(words_of(tokens), whole, strict=True)
        ]
        starts: list[int] = []
        for at, word in enumerate(words):
            goes_on = at > 0 and word.token != word.text == words[at - 1].text and not whole[at].startswith(" ")
            starts.append(starts[-1] if goes_on or (at > 0 and not tokens[at - 1]) else at)
        terms: list[tuple[str, ...]] = [() for _ in words]
        earlier = ""
        for at in dict.fromkeys(starts):
            own = words[at].text
            if is_content_word(own):
                terms[at] = (own, f"{earlier} {own}") if is_content_word(earlier) else (own,)
            earlier = own
        return _Text(words, starts, terms)

    def _at(self, context: int, position: int) -> Place:
        words, starts, terms = self._text(context)
        if position < 0 or not self._contexts[context]["tokens"]:
            return Place(NO_WORD, NO_WORD, NO_WORD, frozenset().union(*terms), None)
        start = starts[position]
        end = next((at for at in range(position, len(words)) if starts[at] != start), len(words))
        around = [*terms[max(start - _TOKENS_BEFORE, 0) : start], *terms[end : end + _TOKENS_AFTER]]
        roles = [turn["role"] for turn in self._contexts[context]["roles"] or () if turn["start"] <= position]
        return Place(
            word=words[position],
            previous=_as_a_whole(words[start - 1]) if start else NO_WORD,
            following=_as_a_whole(words[end]) if end < len(words) else NO_WORD,
            nearby=frozenset().union(*around),
            role=roles[-1] if roles else None,
        )

    def at_each(self, spots: Spots) -> list[Place]:
        return list(map(self.at, spots.contexts.tolist(), spots.positions.tolist()))

    def at_random(self, count: int) -> list[Place]:
        random = np.random.default_rng(0)
        contexts = random.choice(list(self._contexts), count).tolist()
        return [self.at(each, int(random.integers(max(len(self._text(each).words), 1)))) for each in contexts]

    @cached_property
    def background(self) -> "Background":
        contexts = list(self._contexts)
        step = -(-len(contexts) // _MOST_BACKGROUND_CONTEXTS)
        background = Background()
        for context in contexts[::step]:
            background.add(self._text(context), self._contexts[context]["roles"] or [])
        return background


def _as_a_whole(word: Word) -> Word:
    return word._replace(token=word.text)


class Background:
    """How common each word and phrase is in the data."""

    def __init__(self) -> None:
        self._term_counts = Counter[str]()
        """Of content words and phrases."""
        self._word_counts = Counter[str]()
        self._spellings = Counter[str]()
        self._role_counts = Counter[str]()
        self._tokens = 0
        self._texts = 0

    def commonest_words(self, most: int) -> list[str]:
        """Content words."""
        return [term for term, _ in self._term_counts.most_common() if " " not in term][:most]

    def add(self, text: _Text, turns: list[dict[str, Any]]) -> None:
        ends = [*(turn["start"] for turn in turns[1:]), len(text.words)]
        for turn, end in zip(turns, ends, strict=False):
            self._role_counts[turn["role"]] += end - turn["start"]
        self._term_counts.update(term for terms in text.terms for term in terms)
        self._word_counts.update(text.words[at].text for at in set(text.starts))
        self._spellings.update(text.words[at].written for at in set(text.starts))
        self._tokens += len(text.words)
        self._texts += 1

    def share_of_tokens(self, word: str) -> float:
        return self._word_counts[word] / self._tokens

    def share_of_role(self, role: str) -> float:
        return self._role_counts[role] / self._tokens

    def chance_nearby(self, term: str, in_whole_text: bool) -> float:
        """That a random place has the term among its `nearby` ones."""
        window = self._tokens / self._texts if in_whole_text else _TOKENS_BEFORE + _TOKENS_AFTER
        return min(window * max(self._term_counts[term], 1) / self._tokens, 1.0)

    def spelled(self, term: str) -> str:
        """As the data most often writes it."""
        forms = ((word, word.capitalize(), word.upper()) for word in term.split())
        return " ".join(max(own, key=self._spellings.__getitem__) for own in forms)
