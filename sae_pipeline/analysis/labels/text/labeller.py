"""A label for text: what a feature fires on, then what stands beside that, if the examples agree on it.

Such as `"special"`, `"would" after "I"`, `sadness: "grief", "sorrow"` or `text about "oil prices", "crude"`.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sae_pipeline.analysis.features.embedder import Embedder
from sae_pipeline.analysis.labels.samples import Label, Sampled, Spots
from sae_pipeline.analysis.labels.text.places import NO_WORD, Clause, Place, Places
from sae_pipeline.analysis.labels.text.themes import Themes
from sae_pipeline.analysis.labels.text.topics import find_topic
from sae_pipeline.analysis.labels.text.word_groups import Words, is_special_token, quoted

VERSION = "text 2"
_WEIGHT_OF_STRONGEST = 0.75
"""The strongest examples have this share of the say, and the samples from the whole range have the rest."""
_ONE_WORD = 0.75
"""If this share of the strongest examples is one word, the label starts with it."""
_CLEAR = 0.35
"""The gain from which a clause on the word itself is worth stating beside another."""
_LEAST_GAIN_BESIDE = 0.55
_LEAST_GAIN_ALONE = 0.45
"""What a clause on the surroundings must gain to follow one on the word, and to stand in its place."""
_COST_OF_FOLLOWING = 0.15
"""A causal model cannot see the following word, so that is mostly a consequence."""
_COST_OF_TOPIC = 0.2
_LEAST_SHARE_IN_ROLE = 0.95
_LEAST_GAIN = 0.22
"""Below this, the words count as mixed."""
_LEAST_SHARE_AT_START = 0.7
_USUAL_SHARE_AT_START = 0.05
_MOST_OTHERS = 20
_USUAL_PLACES = 512


class Description(NamedTuple):
    text: str
    clauses: list[Clause]

    def fits(self, places: Sequence[Place]) -> np.ndarray:
        """How many of the clauses hold at each place, with the earlier ones counting for more."""
        by_clause = [clause.fits(places) / order for order, clause in enumerate(self.clauses, 1)]
        return np.asarray(np.sum(by_clause, 0))


class TextLabeller:
    def __init__(self, texts: Mapping[int, dict[str, Any]], embedder: Embedder | None) -> None:
        """Without an embedder, it names no themes."""
        self._places = Places(texts)
        self._background = self._places.background
        self._themes = Themes(embedder, self._background, self._places.at_random(_USUAL_PLACES)) if embedder else None

    def label(self, sampled: Sampled) -> Label | None:
        description = self.describe(sampled)
        return description and self.judge(description, sampled)

    def judge(self, description: Description, sampled: Sampled) -> Label:
        trials = sampled.trials
        return Label.judged(description.text, description.fits(self._places.at_each(trials)), trials)

    def describe(self, sampled: Sampled) -> Description | None:
        strongest = sampled.strongest
        is_a_trial = np.isin(strongest.contexts, sampled.trials.contexts)
        spots, weights = _weighted(strongest.only(~is_a_trial), sampled.written_from)
        places = self._places.at_each(spots)
        if places[0].word == NO_WORD:
            topic = self._topic(spots, weights, is_whole_text=True)
            return Description(f"text {topic.text}", [topic]) if topic else _mixed_texts(places)

        own = self._own_word(places, weights, self._places.at_each(strongest))
        beside = [self._previous_word(places, weights), self._following_word(places, weights), self._role(places)]
        beside.append(self._topic(spots, weights, is_whole_text=False))
        best = max(filter(None, beside), key=lambda clause: clause.gain, default=None)
        if best and own.gain < _CLEAR and best.gain >= _LEAST_GAIN_ALONE:
            subject = "text" if best.text.startswith("about") else "words"
            return Description(f"{subject} {best.text}", [best])
        if best and best.gain >= _LEAST_GAIN_BESIDE:
            is_a_list = own.text.startswith('"') and " words such as " not in own.text
            joint = " " if is_a_list else ", "
            if best.text.startswith("about"):
                joint += "in text "
            return Description(f"{own.text}{joint}{best.text}", [own, best])
        return Description(own.text, [own])

    def _own_word(self, places: list[Place], weights: np.ndarray, strongest: list[Place]) -> Clause:
        words = Words([place.word for place in places], weights, self._background)
        group = words.best(self._themes, is_fired_on=True) or words.mixed()
        commonest, count = Counter(place.word.text for place in strongest or places).most_common(1)[0]
        if count >= _ONE_WORD * len(strongest or places) and words.has(commonest):
            group = words.named(commonest)._replace(gain=1.0)
        elif group.gain < _LEAST_GAIN:
            group = words.mixed()
        return Clause(group.text, lambda trials: group.fits([each.word for each in trials]), group.gain)

    def _previous_word(self, places: list[Place], weights: np.ndarray) -> Clause | None:
        for text, is_start in (("at the start of a text", _starts_text), ("at the start of a line", _starts_line)):
            share = float(weights @ list(map(is_start, places)))
            if share >= _LEAST_SHARE_AT_START:
                return Clause(text, partial(_by_place, is_start), share - _USUAL_SHARE_AT_START)
        previous = [place.previous for place in places]
        # White space in a list of words tells a reader nothing.
        visible = [word if word.text.strip() and not is_special_token(word.written) else NO_WORD for word in previous]
        group = Words(visible, weights, self._background).best(self._themes, is_fired_on=False)
        if group is None:
            return None
        return Clause(f"after {group.text}", lambda trials: group.fits([each.previous for each in trials]), group.gain)

    def _following_word(self, places: list[Place], weights: np.ndarray) -> Clause | None:
        words = Words([place.following for place in places], weights, self._background)
        if words.are_absent:
            return None
        group = words.named(most=1)
        gain = group.gain - _COST_OF_FOLLOWING
        return Clause(f"before {group.text}", lambda trials: group.fits([each.following for each in trials]), gain)

    def _role(self, places: list[Place]) -> Clause | None:
        role, count = Counter(place.role for place in places).most_common(1)[0]
        if role is None or count < _LEAST_SHARE_IN_ROLE * len(places):
            return None
        gain = count / len(places) - self._background.share_of_role(role)
        return Clause(f"in the {role}'s turns", partial(_by_place, lambda place: place.role == role), gain)

    def _topic(self, spots: Spots, weights: np.ndarray, *, is_whole_text: bool) -> Clause | None:
        one_per_context = np.unique(spots.contexts, return_index=True)[1]
        places = self._places.at_each(spots.only(one_per_context))
        own_weights = weights[one_per_context] / weights[one_per_context].sum()
        topic = find_topic(places, own_weights, self._background, self._themes, is_whole_text=is_whole_text)
        return topic and Clause(f"about {topic.text}", topic.fits, topic.gain - _COST_OF_TOPIC)


def _mixed_texts(places: list[Place]) -> Description | None:
    """For whole texts in which no topic stands out."""
    counts = Counter(term for place in places for term in sorted(place.nearby) if " " not in term)
    words = [word for word, _ in counts.most_common(3)]
    clause = Clause("", partial(_by_place, lambda place: not place.nearby.isdisjoint(words)), 0.0)
    return Description(f"mixed texts, with words such as {quoted(words)}", [clause]) if words else None


def _starts_text(place: Place) -> bool:
    return place.previous == NO_WORD or is_special_token(place.previous.written)


def _starts_line(place: Place) -> bool:
    return _starts_text(place) or "\n" in place.previous.text


def _by_place(test: Callable[[Place], bool], places: Sequence[Place]) -> np.ndarray:
    return np.array(list(map(test, places)), float)


def _weighted(strongest: Spots, seen: Spots) -> tuple[Spots, np.ndarray]:
    """The strongest, and then the other samples, with weights that grow with the activation and add up to one."""
    known = set(zip(strongest.contexts.tolist(), strongest.positions.tolist(), strict=True))
    places = zip(seen.contexts.tolist(), seen.positions.tolist(), strict=True)
    others = seen.only(np.array([place not in known for place in places], bool))
    others = others.only(np.argsort(-others.activations, kind="stable")[:_MOST_OTHERS])
    spots = Spots(*map(np.concatenate, zip(strongest, others, strict=True)))
    weights = (spots.activations / spots.activations.max()).astype(float) ** 2
    count = len(strongest.contexts)
    most_of_others = weights[:count].sum() * (1 / _WEIGHT_OF_STRONGEST - 1)
    if count and weights[count:].sum() > most_of_others:
        weights[count:] *= most_of_others / weights[count:].sum()
    return spots, weights / weights.sum()
