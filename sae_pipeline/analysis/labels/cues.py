"""The embedded labels for text: the few cues that best tell a feature's examples from other text.

A label reads `"whale", "whales"; after "white"; near "ship"; capitalized words`. It is scored from that text alone.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sae_pipeline.analysis.features.words import whole_tokens, words_of
from sae_pipeline.analysis.labels.samples import Label, Sampled, Spots

MAKER = "cues 1"
_ON = ""
_AFTER = "after"
_BEFORE = "before"
_NEAR = "near"
_ABOUT = "about"
_KIND = "kind"
_NEAR_TOKENS = 12
_MOST_CUES = 8
_LEAST_GAIN = 0.03
_BACKGROUND = 1 << 15
_ENDINGS = ("ing", "ed", "ly", "tion", "s", "er", "est", "al", "ness", "ity", "ous", "ment", "ble")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_CLAUSE = re.compile(rf'(?:^|; )(?:(?:(after|before|near|about) )?({_QUOTED}(?:, {_QUOTED})*)|([^;"]+))')
Cue = tuple[str, str]


class CueLabeller:
    def __init__(self, texts: Mapping[int, dict[str, Any]]) -> None:
        self._texts = texts
        self._numbers = dict[Cue, int]()
        self._cues = list[Cue]()
        self._read = lru_cache(1 << 13)(self._read_context)
        self._at = lru_cache(1 << 19)(self._numbered)
        self._rates: dict[bool, tuple[Counter[int], int]] = {}

    def _read_context(self, number: int) -> tuple[list[str], list[str], list[str]]:
        """Its tokens, their words as written, and those in lower case."""
        tokens = self._texts[number]["tokens"] or re.findall(r"\s*(?:\w+|\S)", self._texts[number]["prompt"])
        words = words_of(tokens)
        return [token.strip(" ").lower() or token for token in whole_tokens(tokens)], words, list(map(str.lower, words))

    def _is_pooled(self, context: int, position: int) -> bool:
        return position < 0 or not self._texts[context]["tokens"]

    def _numbered(self, context: int, position: int) -> np.ndarray:
        numbers = []
        for cue in dict.fromkeys(self._found(context, position)):
            if cue not in self._numbers:
                self._numbers[cue] = len(self._cues)
                self._cues.append(cue)
            numbers.append(self._numbers[cue])
        return np.array(numbers, np.int32)

    def _found(self, context: int, at: int) -> Iterator[Cue]:
        tokens, written, words = self._read(context)
        if self._is_pooled(context, at):
            yield from ((_ABOUT, word) for word in words if word.isalnum())
            return
        yield from ((_ON, tokens[at]), (_ON, words[at]))
        earlier = [word for word in words[max(at - _NEAR_TOKENS, 0) : at] if word != words[at]]
        yield from ((_AFTER, word) for word in earlier[-1:])
        yield from [(_BEFORE, word) for word in words[at : at + 4] if word != words[at]][:1]
        yield from ((_NEAR, word) for word in earlier if word.strip())
        turns = [turn["role"] for turn in self._texts[context]["roles"] or () if turn["start"] <= at]
        yield from ((_KIND, f"{role} turns") for role in turns[-1:])
        yield from ((_KIND, kind) for kind in _kinds(tokens[at], written[at], at))

    def _background(self, pooled: bool) -> tuple[Counter[int], int]:
        """How often each cue occurs, in so many random places."""
        if pooled not in self._rates:
            random = np.random.default_rng(0)
            counts = Counter[int]()
            if pooled:
                contexts = list(self._texts)
            else:
                contexts = [key for key, each in self._texts.items() if each["tokens"]]
            picks = np.sort(random.choice(contexts, min(_BACKGROUND, len(contexts) * (4 if pooled else 128))))
            for context, share in zip(picks.tolist(), random.random(len(picks)), strict=True):
                counts.update(self._at(context, -1 if pooled else int(share * len(self._read(context)[0]))).tolist())
            self._rates[pooled] = counts, len(picks)
        return self._rates[pooled]

    def _at_each(self, spots: Spots) -> list[np.ndarray]:
        return list(map(self._at, spots.contexts.tolist(), spots.positions.tolist()))

    def write(self, seen: Spots) -> str:
        """Each next cue is the one that covers most of the examples that are left, less how common it is anyway."""
        found = self._at_each(seen)
        numbers, columns, counts = np.unique(np.concatenate(found), return_inverse=True, return_counts=True)
        has = np.zeros((len(found), len(numbers)), np.float32)
        has[np.repeat(np.arange(len(found)), list(map(len, found))), columns] = 1
        usable = counts >= min(2, len(found))
        usable |= np.array([self._cues[each][0] == _ON for each in numbers.tolist()], bool) if len(found) < 8 else False
        numbers = numbers[usable]
        has = has[:, usable]
        background, total = self._background(self._is_pooled(int(seen.contexts[0]), int(seen.positions[0])))
        costs = np.array([background[each] / total + _COSTS[self._cues[each][0]] for each in numbers.tolist()])
        left = seen.activations / seen.activations.sum()
        chosen = list[Cue]()
        while len(numbers) and len(chosen) < _MOST_CUES:
            gains = left @ has - costs
            best = int(gains.argmax())
            if chosen and gains[best] < _LEAST_GAIN:
                break
            chosen.append(self._cues[numbers[best]])
            left = left * (1 - has[:, best])
            costs[best] = np.inf
        return _spelled(chosen)

    def fits(self, label: str, trials: Spots) -> np.ndarray:
        """How many of the label's clauses hold at each, with the earlier ones counting for more."""
        found = self._at_each(trials)
        weights = np.zeros(len(found))
        numbers = np.concatenate([[-2], *found])[1:]
        owners = np.repeat(np.arange(len(found)), list(map(len, found)))
        for place, clause in enumerate(_parsed(label), 1):
            wanted = np.array([self._numbers.get(cue, -1) for cue in clause])
            weights[owners[(numbers[:, None] == wanted).any(1)]] += 1 / place
        return weights

    def label(self, sampled: Sampled) -> Label | None:
        label = self.write(sampled.seen)
        if not label:
            return None
        return Label.judged(label, self.fits(label, sampled.unseen), sampled.unseen)


_COSTS = {_ON: 0.0, _ABOUT: 0.0, _KIND: 0.01, _AFTER: 0.01, _BEFORE: 0.03, _NEAR: 0.04}
"""An example has many words near it, so some agree by chance."""


def _kinds(token: str, word: str, position: int) -> Iterator[str]:
    if word[:1].isupper():
        yield "words in capitals" if word.isupper() and len(word) > 1 else "capitalized words"
    if word.isdigit():
        yield "numbers"
    elif word.isalpha():
        lower = word.lower()
        yield from (f"words in -{end}" for end in _ENDINGS if lower.endswith(end) and len(word) > len(end) + 2)
        if token != lower:
            yield "starts of rare words" if lower.startswith(token) else "later parts of words"
        elif len(word) > 6:
            yield "long words"
    elif not any(map(str.isalnum, word)):
        yield "punctuation" if word.strip() else "white space"
    if position <= 3:
        yield "the start of a window"


def _spelled(cues: Sequence[Cue]) -> str:
    clauses: dict[str, list[str]] = {}
    for relation, term in cues:
        if relation == _KIND:
            clauses.setdefault(term, [])
        else:
            clauses.setdefault(relation, []).append(json.dumps(term, ensure_ascii=False))
    return "; ".join(f"{head} {', '.join(terms)}".strip() for head, terms in clauses.items())


def _parsed(label: str) -> Iterator[list[Cue]]:
    for relation, terms, kind in _CLAUSE.findall(label):
        yield [(_KIND, kind)] if kind else [(relation, term) for term in json.loads(f"[{terms}]")]
