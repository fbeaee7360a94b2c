"""Finding which words belong together in meaning, and a name for what they share."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from importlib import resources

import numpy as np

from sae_pipeline.analysis.features.embedder import Embedder, centre_of, centred, unit
from sae_pipeline.analysis.labels.text.places import Background, Place

_MOST_WORDS = 24_000
_LEAST_COSINE_OF_MEMBER = 0.25
_LEAST_COSINE_OF_KIND = 0.62
_LEAST_COSINE_TO_KIND = 0.3
"""Of each word that a label lists under the kind's name."""


def _kinds() -> dict[str, list[str]]:
    """Each kind's name, with some words of that kind."""
    lines = resources.files("sae_pipeline.analysis.labels.text").joinpath("kinds.txt").read_text().splitlines()
    return {name: words.split() for name, words in (line.split(": ") for line in lines)}


class Themes:
    """It knows the data's commonest words. Any other word is close to nothing."""

    def __init__(self, embedder: Embedder, background: Background, usual: Sequence[Place]) -> None:
        """`usual` are random places."""
        kinds = _kinds()
        of_kinds = [word for words in kinds.values() for word in words]
        words = list(dict.fromkeys([*background.commonest_words(_MOST_WORDS), *of_kinds]))
        embedded = embedder.embed(words)
        self._vectors = np.vstack([centred(embedded, centre_of(embedded)), np.zeros_like(embedded[:1])])
        self._numbers = {word: number for number, word in enumerate(words)}
        self._mean_of_words = lru_cache(1 << 16)(self._of_words)
        self._usual_mean = np.mean([self._mean_of_words(place.nearby) for place in usual], 0)
        self.usual_gists = self.gists(usual)
        self._kind_names = list(kinds)
        self._kind_vectors = np.array([self.mean(own) for own in kinds.values()])

    def vectors(self, terms: Iterable[str]) -> np.ndarray:
        """A phrase has the direction of its first and last word together."""
        ends = [(words[0], words[-1]) for words in (term.split(" ") for term in terms)]
        numbers = [[self._numbers.get(word, -1) for word in pair] for pair in ends]
        return unit(self._vectors[np.array(numbers, int).reshape(-1, 2)].sum(1))

    def _of_words(self, terms: frozenset[str]) -> np.ndarray:
        numbers = sorted(self._numbers[term] for term in terms if term in self._numbers)
        return unit(self._vectors[numbers].sum(0))

    def gists(self, places: Iterable[Place]) -> np.ndarray:
        """What the text around each place is about: the mean of its words, less that of any text."""
        means = np.array([self._mean_of_words(place.nearby) for place in places]).reshape(-1, len(self._usual_mean))
        return unit(means - self._usual_mean)

    def mean(self, terms: Sequence[str]) -> np.ndarray:
        return unit(self.vectors(terms).sum(0))

    def members(self, weights: Mapping[str, float]) -> list[str]:
        """The terms that are close to the mean of the others, the weightiest first."""
        terms = sorted(weights, key=weights.__getitem__, reverse=True)
        for _ in range(2):  # again without the strays, which pull the mean away
            if len(terms) < 2:
                return []
            vectors = self.vectors(terms)
            weighted = vectors * np.sqrt([weights[term] for term in terms])[:, None]
            cosines = (vectors * unit(weighted.sum(0) - weighted)).sum(1)
            terms = [term for term, cosine in zip(terms, cosines, strict=True) if cosine >= _LEAST_COSINE_OF_MEMBER]
        return terms

    def kind_of(self, terms: Sequence[str], listed: Sequence[str]) -> str | None:
        """The name of the kind that the terms are of, if there is a clear one that fits each of the `listed` ones."""
        cosines = self._kind_vectors @ self.mean(terms)
        best = int(cosines.argmax())
        fits_each = (self.vectors(listed) @ self._kind_vectors[best]).min() >= _LEAST_COSINE_TO_KIND
        return self._kind_names[best] if cosines[best] >= _LEAST_COSINE_OF_KIND and fits_each else None
