"""Finding features by words and by meaning. `web/site/search.js` ranks them the same way."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sae_pipeline.analysis.features.words import FUNCTION_WORDS

BY_MEANING = 3
"""The rank of a match by meaning: after the features that are named by the query, and before all other matches."""
_HAS_WORDS = 4
MISSED = 7
_CLOSER_WITH_WORDS = 0.2


def rank(query: str, number: int, label: str, words: Sequence[str], files: Sequence[str]) -> int:
    """Lower is better. `label` includes the note, and `words` has the strongest first.

    Every term must match, but for function words beside others.
    """
    if re.fullmatch(r"#?\d[\d,]*", query) and int(re.sub(r"\D", "", query)) == number:
        return 0
    label = label.lower()
    words = [word.strip().lower() for word in words]

    def of_term(term: str) -> int:
        in_label = term in label and re.search(rf"(?<!\w){re.escape(term)}(?!\w)", label.partition(";")[0])
        # The words of a mixed feature's label are only samples of what it fires on.
        leads_label = term in words[:1] and label.split('"')[1:2] == [term] and not label.startswith("mixed ")
        if in_label and (leads_label or '"' not in label):
            return 1
        if term in words[:1]:
            return 2
        if in_label or term in words:
            return _HAS_WORDS
        if term in label or any(term in word for word in words):
            return 5
        if any(term in file.lower() for file in files):
            return 6
        return MISSED

    terms = query.lower().split()
    return max(map(of_term, [term for term in terms if term not in FUNCTION_WORDS] or terms), default=MISSED)


def entry(row: Mapping[str, Any]) -> tuple[str, list[str]]:
    """A feature's label with its note, and its words and tokens."""
    words = (word.strip() for word in (*row["words"], *row["tokens"]))
    return "; ".join(filter(None, (row["label"], row["note"]))), list(dict.fromkeys(filter(None, words)))


class Match(NamedTuple):
    """Better matches sort first."""

    rank: int
    distance: float
    """In meaning, for a match by meaning, and otherwise zero."""


def match(rank_by_words: int, closeness: float | None) -> Match:
    """`closeness` is None for a feature that is not related to the query in meaning."""
    if closeness is None or rank_by_words < BY_MEANING:
        return Match(rank_by_words, 0.0)
    has_words = rank_by_words == _HAS_WORDS
    return Match(BY_MEANING, round(1 + _CLOSER_WITH_WORDS * (not has_words) - closeness, 2))
