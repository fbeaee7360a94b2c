"""Finding features by words and by meaning. `web/site/search.js` ranks them the same way."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

BY_MEANING = 4
"""The rank of a match by meaning: after whole words, and before parts of words."""
MISSED = 7


def rank(query: str, number: int, label: str, words: Sequence[str], files: Sequence[str]) -> int:
    """Lower is better. `label` includes the note, and `words` has the strongest first. Every term must match."""
    if re.fullmatch(r"#?\d[\d,]*", query) and int(re.sub(r"\D", "", query)) == number:
        return 0
    label = label.lower()
    words = [word.strip().lower() for word in words]

    def of_term(term: str) -> int:
        in_label = term in label and re.search(rf"(?<!\w){re.escape(term)}(?!\w)", label.partition(";")[0])
        if in_label and (term in words[:1] or '"' not in label):
            return 1
        if term in words[:1]:
            return 2
        if in_label or term in words:
            return 3
        if term in label or any(term in word for word in words):
            return 5
        if any(term in file.lower() for file in files):
            return 6
        return MISSED

    return max(map(of_term, query.lower().split()), default=MISSED)


def entry(row: Mapping[str, Any]) -> tuple[str, list[str]]:
    """A feature's label with its note, and its words and tokens."""
    words = (word.strip() for word in (*row["words"], *row["tokens"]))
    return "; ".join(filter(None, (row["label"], row["note"]))), list(dict.fromkeys(filter(None, words)))


class Match(NamedTuple):
    """Better matches sort first."""

    rank: int
    distance: float
    """One less its closeness in meaning, for a match by meaning, and otherwise zero."""


def match(rank_by_words: int, closeness: float | None) -> Match:
    """`closeness` is None for a feature that is not related to the query in meaning."""
    if closeness is None or rank_by_words < BY_MEANING:
        return Match(rank_by_words, 0.0)
    return Match(BY_MEANING, 1 - closeness)
