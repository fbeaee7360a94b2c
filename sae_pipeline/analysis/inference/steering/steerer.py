"""Choosing features and amounts, and checking the choice on sampled texts."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.analysis.features.words import content_words
from sae_pipeline.analysis.inference.steering.choosing import choose_features
from sae_pipeline.analysis.inference.steering.concept import Concept, mentions
from sae_pipeline.analysis.inference.steering.neutral import NeutralTexts, expected_surprise
from sae_pipeline.config.activations import Site
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import ModelAdapter

AIMED_PERPLEXITY = 2.4
MOST_PERPLEXITY = 2.8
"""Both are multiples of the unsteered perplexity, under the unsteered model."""
_LEAST_DISTINCT = 0.85
"""As a multiple of the unsteered texts' share of distinct tokens."""
_BACKING_OFF = 0.8
_MOST_TRIALS = 4
_TRIAL_SAMPLES_PER_OPENING = 2
_TEXTS_FOR_STRENGTH = 6
_MOST_DOUBLINGS = 12
_BISECTIONS = 3
_FEWEST_MENTIONS = 3
Amounts = Mapping[int, float]


class Trial(NamedTuple):
    """Of texts that were sampled with these amounts."""

    amounts: dict[int, float]
    texts: Sequence[str]
    perplexity: float
    """As a multiple of the unsteered texts'."""


class Steerer:
    """Use it while the SAE has no edits of its own."""

    def __init__(
        self,
        adapter: ModelAdapter,
        sae: Sae,
        site: Site,
        tokenizer: Any,
        features: Any,
        steered: Callable[[Amounts], AbstractContextManager[None]],
    ) -> None:
        """Within `steered`, the model runs with those amounts added. `features` may be None."""
        self._adapter = adapter
        self._sae = sae
        self._tokenizer = tokenizer
        self._features = features
        self._steered = steered
        self._texts = NeutralTexts(adapter, site, tokenizer)

    def for_features(self, numbers: list[int]) -> tuple[dict[int, float], str]:
        """The amounts, in proportion to the features' largest activations, and a sentence on how they fared."""
        if not numbers:
            raise ConfigError("There is no feature to steer with. Give a number, or a concept such as 'the sea'.")
        known = [self._features[number] for number in numbers] if self._features else []
        largest = {each.number: each.max for each in known}
        trial = self._fluent({number: largest.get(number) or 1.0 for number in numbers})
        own_tokens = (token for each in known for token in (*each.tokens[:3], *each.promotes))
        words = content_words(" ".join(own_tokens))
        return trial.amounts, self._check(trial, words, "a word that it fires on or promotes")

    def for_concept(self, text: str) -> tuple[dict[int, float], str]:
        """The same for the features that bring up a concept."""
        concept = Concept(text, self._tokenizer, self._token_vectors)
        direction = concept.direction(self._texts, anywhere=False)
        amounts = self._features_along(direction)
        if amounts:
            # A direction that raises a whole topic gains less and less. The gradient under steering shows what is left.
            with self._steered(_times(amounts, self._aimed_strength(amounts, bisections=1))):
                direction = direction + concept.direction(self._texts, anywhere=True)
            amounts = self._features_along(direction)
        trial = self._fluent(amounts) if amounts else None
        found = mentions(concept.words, trial.texts) if trial else 0
        if trial is None or found < _FEWEST_MENTIONS:
            raise ConfigError(
                f"This dictionary has nothing for {text!r}: with its best features, {found} of the sampled texts "
                "brought it up. Try a commoner word, or train on text about it."
            )
        check = self._check(trial, concept.words, f"a word of {text!r}")
        if self._features and self._features.searches_by_meaning and not self._features.search(text, limit=1):
            lack = f"No single feature is about {text!r}, so these only add up to its direction."
            warnings.warn(lack, stacklevel=3)
            check = f"{check} {lack}"
        return trial.amounts, check

    def _features_along(self, direction: Tensor) -> dict[int, float]:
        decoder = self._sae.W_dec.data
        return choose_features(decoder, self._is_alive, direction.to(decoder.device), self._likelihood_gradients)

    def _check(self, trial: Trial, words: list[str], wanted: str) -> str:
        fluency = f"Steered samples have {trial.perplexity:.1f} times the unsteered perplexity."
        if not words:
            return fluency
        count = len(trial.texts)
        unsteered = mentions(words, self._texts.written(self._texts.plain[:count]))
        return f"{fluency} {mentions(words, trial.texts)} of {count} have {wanted}, against {unsteered} unsteered."

    @cached_property
    def _is_alive(self) -> Tensor:
        if not self._features:
            return torch.ones(self._sae.latents, dtype=torch.bool, device=self._sae.W_dec.device)
        return torch.tensor(self._features.table["density"].to_numpy() > 0, device=self._sae.W_dec.device)

    @cached_property
    def _token_vectors(self) -> Tensor | None:
        head = getattr(self._adapter.module, "get_output_embeddings", lambda: None)()
        if head is None or head.weight.is_meta:
            return None
        vectors = head.weight.detach()[: len(self._tokenizer)]
        return normalize(vectors - vectors.mean(0))

    @cached_property
    def _likelihood_gradients(self) -> Tensor:
        texts = self._texts
        return texts.gradients(texts.plain, lambda *given: texts.of_new_tokens(*given).sum())

    @cached_property
    def _plain_perplexity(self) -> float:
        return self._texts.perplexity(self._texts.plain)

    def _fluent(self, proportions: Amounts) -> Trial:
        """The strongest multiple of them whose samples are neither too surprising nor repetitive."""
        texts = self._texts
        strength = self._aimed_strength(proportions)
        for _ in range(_MOST_TRIALS):
            amounts = _times(proportions, strength)
            with self._steered(amounts):
                samples = texts.sample(_TRIAL_SAMPLES_PER_OPENING, seed=1)
            perplexity = texts.perplexity(samples) / self._plain_perplexity
            is_varied = texts.distinct_share(samples) >= _LEAST_DISTINCT * texts.distinct_share(texts.plain)
            if perplexity <= MOST_PERPLEXITY and is_varied:
                break
            strength *= _BACKING_OFF
        return Trial(amounts, texts.written(samples), perplexity)

    def _aimed_strength(self, proportions: Amounts, bisections: int = _BISECTIONS) -> float:
        """Found on fixed texts, where one pass tells the perplexity to expect, with no noise from sampling."""
        texts = self._texts
        ids = texts.plain[:_TEXTS_FOR_STRENGTH]
        new = slice(texts.opening_length - 1, None)
        plain = texts.log_probabilities(ids)[:, new]
        most_surprise = expected_surprise(plain, plain) + math.log(AIMED_PERPLEXITY)

        def is_too_strong(strength: float) -> bool:
            with self._steered(_times(proportions, strength)):
                return expected_surprise(texts.log_probabilities(ids)[:, new], plain) > most_surprise

        strength = self._first_guess(proportions)
        starts_too_strong = is_too_strong(strength)
        step = 0.5 if starts_too_strong else 2.0
        for _ in range(_MOST_DOUBLINGS):
            if is_too_strong(strength * step) != starts_too_strong:
                break
            strength *= step
        weak, strong = sorted((strength, strength * step))
        for _ in range(bisections):
            middle = math.sqrt(weak * strong)
            if is_too_strong(middle):
                strong = middle
            else:
                weak = middle
        return math.sqrt(weak * strong)

    def _first_guess(self, proportions: Amounts) -> float:
        """The strength at which the added vector is a quarter as long as the mean row."""
        decoder = self._sae.W_dec.data
        vector = decoder.new_tensor(list(proportions.values())) @ decoder[list(proportions)]
        return max(float(self._sae.b_dec.norm()) / 4, 1.0) / max(float(vector.norm()), 1e-30)


def _times(proportions: Amounts, strength: float) -> dict[int, float]:
    return {number: strength * value for number, value in proportions.items()}
