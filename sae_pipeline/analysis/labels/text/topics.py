"""What the texts around a feature's examples are about, in words and phrases of the data."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sae_pipeline.analysis.labels.text.places import Background, Clause, Place
from sae_pipeline.analysis.labels.text.themes import Themes
from sae_pipeline.analysis.labels.text.word_groups import MOST_LISTED, quoted, without_inflections

_LEAST_LIFT = 3
"""A term counts if it is so many times as common around the examples as elsewhere."""
_CANDIDATES = 24
_LEAST_WEIGHT = 0.25
"""Of a listed term, as a share of the first one's."""
_SHARE_IN_PHRASE = 0.7
"""A phrase is listed in place of a word that stands in it this often."""
_LEAST_COSINE = 0.3
"""Between the listed terms and the gist of a text that is on their topic."""


def find_topic(
    places: Sequence[Place], weights: np.ndarray, background: Background, themes: Themes | None, *, is_whole_text: bool
) -> Clause | None:
    """Each place must be of another context. None if no term stands out."""
    counts = Counter(term for place in places for term in place.nearby)
    fewest = min(2, len(places))
    shares = dict.fromkeys(sorted(term for term, count in counts.items() if count >= fewest), 0.0)
    for place, weight in zip(places, weights.tolist(), strict=True):
        for term in place.nearby & shares.keys():
            shares[term] += weight
    lifts = {term: share / background.chance_nearby(term, is_whole_text) for term, share in shares.items()}
    standing_out = {term: shares[term] * math.log(lift) for term, lift in lifts.items() if lift >= _LEAST_LIFT}
    ranked = sorted(standing_out, key=lambda term: -standing_out[term])[:_CANDIDATES]
    if not ranked:
        return None
    if themes:
        # A term that is close to what the texts are about names that better than one that merely comes with it.
        gists = themes.gists(places)
        closeness = (themes.vectors(ranked) @ (weights @ gists)).clip(0.05).tolist()
        standing_out = {term: standing_out[term] * own for term, own in zip(ranked, closeness, strict=True)}
        ranked.sort(key=lambda term: -standing_out[term])
    strong = [term for term in ranked if standing_out[term] >= _LEAST_WEIGHT * standing_out[ranked[0]]]
    listed = _distinct(strong, shares)[:MOST_LISTED]
    kind = themes.kind_of(strong[: 2 * MOST_LISTED], listed[:2]) if themes else None
    terms = quoted(map(background.spelled, listed))

    meaning = themes.mean(listed) if themes else np.zeros(0)

    def fits(trials: Sequence[Place]) -> np.ndarray:
        has_term = np.array([not place.nearby.isdisjoint(listed) for place in trials], float)
        if not themes:
            return has_term
        return np.asarray((has_term + (themes.gists(trials) @ meaning).clip(0)) / 2)

    with_term = float(weights @ [not place.nearby.isdisjoint(listed) for place in places])
    gain = with_term - sum(background.chance_nearby(term, is_whole_text) for term in listed)
    if themes and len(listed) > 2:
        on_topic = float(weights @ (gists @ meaning >= _LEAST_COSINE))
        gain = max(gain, on_topic - float(np.mean(themes.usual_gists @ meaning >= _LEAST_COSINE)))
    return Clause(f"{kind}: {terms}" if kind else terms, fits, gain)


def _distinct(terms: list[str], shares: dict[str, float]) -> list[str]:
    """No word stands in two of them."""
    phrases = [term for term in terms if " " in term]
    listed: list[str] = []
    for term in without_inflections(terms):
        usual = (each for each in phrases if term in each.split() and shares[each] >= _SHARE_IN_PHRASE * shares[term])
        term = next(usual, term)
        if not set(term.split()) & set(" ".join(listed).split()):
            listed.append(term)
    return listed
