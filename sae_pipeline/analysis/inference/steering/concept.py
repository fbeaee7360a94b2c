"""A concept in words, as the direction at the site that makes the model more likely to say them."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.analysis.features.words import content_words, is_content_word
from sae_pipeline.analysis.inference.steering.neutral import NeutralTexts
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.tokens import read_token

_RELATED_TOKENS = 6
_MOST_WORDS = 6
_TEXTS_FOR_GRADIENT = 8
_MOST_WORD_TOKENS = 4
_SHORTEST_STEM = 5


class Concept:
    def __init__(self, text: str, tokenizer: Any, token_vectors: Tensor | None) -> None:
        """`token_vectors` are the model's output embeddings. Near a word's lie its plural and its synonyms."""
        written = re.findall(r"\w+", text)
        meant = [word for word in written if is_content_word(word.lower())] or written or text.split()
        if not meant:
            raise ConfigError("The concept is empty. Give a word or a phrase, such as 'the sea'.")
        meant = list(dict.fromkeys(meant))[:_MOST_WORDS]
        self._spellings = [tokenizer(f" {word}", add_special_tokens=False)["input_ids"] for word in meant]
        self._related = {ids[0]: _nearest(ids[0], token_vectors) for ids in self._spellings if len(ids) == 1}
        related = (read_token(tokenizer, token) for tokens in self._related.values() for token in tokens)
        self.words = list(dict.fromkeys([*map(str.lower, meant), *content_words(" ".join(related))]))
        """A text that has one of these brings the concept up."""

    def direction(self, texts: NeutralTexts) -> Tensor:
        """[width]. Each of its words counts alike."""
        return torch.stack([normalize(self._gradient(ids, texts), dim=0) for ids in self._spellings]).sum(0)

    def _gradient(self, spelling: list[int], texts: NeutralTexts) -> Tensor:
        if len(spelling) == 1:
            score = partial(_of_any_token, self._related[spelling[0]])
            return texts.gradients(texts.plain[:_TEXTS_FOR_GRADIENT], score).sum(0)
        word = torch.tensor(spelling[:_MOST_WORD_TOKENS])
        starts = texts.plain[:, : max(texts.plain.shape[1] // 4, 2)]
        ending_in_word = torch.cat([starts, word.expand(len(starts), -1)], 1)
        return texts.gradients(ending_in_word, partial(_of_last_tokens, len(word))).sum(0)


def _nearest(token: int, vectors: Tensor | None) -> list[int]:
    if vectors is None:
        return [token]
    cosines = vectors @ vectors[token]
    return cosines.topk(min(_RELATED_TOKENS, len(cosines))).indices.tolist()


def _of_any_token(tokens: list[int], log_probabilities: Tensor, _: Tensor) -> Tensor:
    return log_probabilities[:, 1:, tokens].logsumexp(-1).sum()


def _of_last_tokens(count: int, log_probabilities: Tensor, ids: Tensor) -> Tensor:
    last = ids[:, -count:, None].to(log_probabilities.device)
    return log_probabilities[:, -count - 1 : -1].gather(2, last).sum()


def mentions(words: Sequence[str], texts: Iterable[str]) -> int:
    """How many of the texts have one of the words. A long word may have any ending, and a short one a plural's."""

    def pattern(word: str) -> str:
        if not word.isascii():  # some scripts have no spaces
            return re.escape(word)
        ending = "" if len(word) >= _SHORTEST_STEM else r"s?(?!\w)"
        return rf"(?<!\w){re.escape(word)}{ending}"

    any_word = re.compile("|".join(map(pattern, words)), re.IGNORECASE)
    return sum(any_word.search(text) is not None for text in texts)
