"""Choosing what to test: the features that go with an outcome in the first half of the documents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from scipy import sparse

from sae_pipeline.analysis.features.embedder import unit
from sae_pipeline.analysis.features.words import content_words
from sae_pipeline.analysis.studies.association import LengthAdjusted

MOST_TESTED = 40
_MOST_CANDIDATES = 400
_CUTS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.75)
"""A feature may count only above such a share of its large codes, since its weak ones are often noise."""
_FEWEST_DOCUMENTS = 5
_LEAST_SCORE = 2.0
_LEAST_ADDED_SCORE = 1.5
"""What a pattern must add to those that were chosen before it."""
_SAME_DOCUMENTS = 0.6
_SAME_DIRECTION = 0.5
_SAME_GIST = 0.45
"""Two features say the same if their documents, their directions or their documents' gists have such a cosine."""
_SAME_WORDS = 0.5
"""Or if so large a share of their labels' words is in both."""


@dataclass
class Pattern:
    """A document has it if one of its features is above its threshold."""

    outcome: int
    direction: int
    """1 if it goes with a higher outcome, and -1 with a lower."""
    features: list[int] = field(default_factory=list)
    """The one that names it comes first."""
    thresholds: list[float] = field(default_factory=list)

    def marks(self, codes: sparse.csc_array) -> np.ndarray:
        return np.asarray((codes[:, self.features].toarray() > self.thresholds).any(1))

    def strengths(self, codes: sparse.csc_array) -> np.ndarray:
        return np.asarray(codes[:, self.features].sum(1))


def choose_patterns(
    codes: sparse.csc_array,
    outcomes: np.ndarray,
    documents: LengthAdjusted,
    directions: np.ndarray,
    labels: Sequence[str | None],
) -> list[Pattern]:
    """`codes` is [documents, latents], `outcomes` is [documents, outcomes], and `directions` are of length one."""
    residuals = np.column_stack([documents.residual(each) for each in outcomes.T])
    candidates = _candidates(codes, residuals, documents)
    return _most_telling(_merged(candidates, codes, residuals, directions, labels), codes, residuals, documents)


def _candidates(codes: sparse.csc_array, residuals: np.ndarray, documents: LengthAdjusted) -> list[Pattern]:
    """Single features, strongest first, each with its best outcome and threshold."""
    counts = np.diff(codes.indptr)
    feature_of = np.repeat(np.arange(codes.shape[1], dtype=np.int32), counts)
    ascending = np.r_[codes.data[np.lexsort((codes.data, feature_of))], 0]
    large = ascending[np.maximum(codes.indptr[1:] - _FEWEST_DOCUMENTS, codes.indptr[:-1])]
    best = np.full(codes.shape[1], _LEAST_SCORE)
    found = {}
    for cut in _CUTS:
        thresholds = cut * large
        is_above = (codes.data > thresholds[feature_of]).astype(np.float32)
        marks = sparse.csc_array((is_above, codes.indices, codes.indptr), codes.shape)
        scores = documents.scores(marks, residuals)
        scores[marks.T @ documents.weights < _FEWEST_DOCUMENTS] = 0
        # Among groups, what one of them has more of says more than what another lacks.
        merits = np.abs(scores) if residuals.shape[1] == 1 else scores
        for feature in np.flatnonzero(merits.max(1) > best).tolist():
            outcome = int(merits[feature].argmax())
            best[feature] = merits[feature, outcome]
            direction = int(np.sign(scores[feature, outcome]))
            found[feature] = Pattern(outcome, direction, [feature], [float(thresholds[feature])])
    return [found[feature] for feature in sorted(found, key=lambda each: (-best[each], each))][:_MOST_CANDIDATES]


def _merged(
    candidates: list[Pattern],
    codes: sparse.csc_array,
    residuals: np.ndarray,
    directions: np.ndarray,
    labels: Sequence[str | None],
) -> list[Pattern]:
    """Each joins the first stronger one that says the same. It is compared with that one alone, so no chains form."""
    if not candidates:
        return []
    features = [each.features[0] for each in candidates]
    marks = np.array([each.marks(codes) for each in candidates], np.float32)
    gists = _gists(candidates, marks, codes, residuals) @ directions
    are_alike = _cosines(marks - marks.mean(1, keepdims=True)) >= _SAME_DOCUMENTS
    are_alike |= _cosines(directions[features]) >= _SAME_DIRECTION
    are_alike |= _cosines(gists) >= _SAME_GIST

    def say_the_same(one: int, other: int) -> bool:
        sides = {(candidates[at].outcome, candidates[at].direction) for at in (one, other)}
        return len(sides) == 1 and (
            are_alike[one, other] or have_same_words(labels[features[one]], labels[features[other]])
        )

    leaders: list[int] = []
    for number, candidate in enumerate(candidates):
        leader = next((each for each in leaders if say_the_same(each, number)), None)
        if leader is None:
            leaders.append(number)
        else:
            candidates[leader].features += candidate.features
            candidates[leader].thresholds += candidate.thresholds
    return [candidates[each] for each in leaders]


def _gists(candidates: list[Pattern], marks: np.ndarray, codes: sparse.csc_array, residuals: np.ndarray) -> np.ndarray:
    """[candidates, latents]: the codes of each one's strongest documents, less those of all documents on its side."""
    weights = marks * codes[:, [each.features[0] for each in candidates]].T.toarray() ** 2
    sides = np.array([residuals[:, each.outcome] * each.direction > 0 for each in candidates], np.float32)
    return np.asarray((weights / weights.sum(1, keepdims=True) - sides / sides.sum(1, keepdims=True)) @ codes)


def _cosines(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(unit(vectors) @ unit(vectors).T)


def have_same_words(label: str | None, other: str | None) -> bool:
    words = [_naming_words(label), _naming_words(other)]
    return len(words[0] & words[1]) >= _SAME_WORDS * max(*map(len, words), 1)


@lru_cache(1024)
def _naming_words(label: str | None) -> set[str]:
    """A built-in label quotes the data's words, and the rest of it is the same in many labels."""
    quoted = re.findall(r'"([^"]*)"', label or "")
    return set(content_words(" ".join(quoted) or label or ""))


def _most_telling(
    patterns: list[Pattern], codes: sparse.csc_array, residuals: np.ndarray, documents: LengthAdjusted
) -> list[Pattern]:
    """One at a time, the pattern that explains most of what those before it have left of its outcome."""
    if not patterns:
        return []
    roots = np.sqrt(documents.weights)
    x = np.array([roots * documents.residual(each.marks(codes).astype(float)) for each in patterns])
    y = roots[:, None] * residuals
    gram = x @ x.T
    products = x @ (y / np.sqrt((y**2).sum(0).clip(1e-300) / documents.weights.sum()))
    own = np.arange(len(patterns)), np.array([each.outcome for each in patterns])
    signs = np.array([each.direction for each in patterns])
    chosen: list[Pattern] = []
    while len(chosen) < MOST_TESTED:
        added = signs * products[own] / np.sqrt(gram.diagonal().clip(1))
        best = int(added.argmax())
        if added[best] < _LEAST_ADDED_SCORE:
            break
        chosen.append(patterns[best])
        shares = gram[best] / gram[best, best]
        products = products - np.outer(shares, products[best])
        gram = gram - np.outer(shares, gram[best])
    return chosen
