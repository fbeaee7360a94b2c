"""A concept in words, as the direction at the site that makes the model more likely to say them."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.analysis.features.words import content_words, is_content_word
from sae_pipeline.analysis.inference.steering.neutral import NeutralTexts
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.tokens import read_token

_NEAREST_TOKENS = 16
_SHORTEST_FORM = 3
_MOST_WORDS = 6
_TEXTS_FOR_GRADIENT = 8
_MOST_WORD_TOKENS = 4
_SHORTEST_STEM = 5


class Concept:
    def __init__(self, text: str, tokenizer: Any, token_vectors: Tensor | None) -> None:
        """`token_vectors` are the model's output embeddings. Near a word's lie its other forms."""
        written = re.findall(r"\w+", text)
        meant = [word for word in written if is_content_word(word.lower())] or written or text.split()
        if not meant:
            raise ConfigError("The concept is empty. Give a word or a phrase, such as 'the sea'.")
        meant = list(dict.fromkeys(meant))[:_MOST_WORDS]
        self._spellings = [tokenizer(f" {word}", add_special_tokens=False)["input_ids"] for word in meant]
        self._forms = {ids[0]: _forms(ids[0], tokenizer, token_vectors) for ids in self._spellings if len(ids) == 1}
        forms = (read_token(tokenizer, token) for tokens in self._forms.values() for token in tokens)
        self.words = list(dict.fromkeys([*map(str.lower, meant), *content_words(" ".join(forms))]))
        """A text that has one of these brings the concept up."""

    def direction(self, texts: NeutralTexts, *, anywhere: bool) -> Tensor:
        """[width], of length one. It makes the words likelier at every position, or else `anywhere` in a text."""
        of_each_word = [normalize(self._gradient(ids, texts, anywhere), dim=0) for ids in self._spellings]
        return normalize(torch.stack(of_each_word).sum(0), dim=0)

    def _gradient(self, spelling: list[int], texts: NeutralTexts, anywhere: bool) -> Tensor:
        if len(spelling) == 1:
            score = partial(_of_any_token, self._forms[spelling[0]], anywhere)
            return texts.gradients(texts.plain[:_TEXTS_FOR_GRADIENT], score).sum(0)
        word = torch.tensor(spelling[:_MOST_WORD_TOKENS])
        starts = texts.plain[:, : max(texts.plain.shape[1] // 4, 2)]
        ending_in_word = torch.cat([starts, word.expand(len(starts), -1)], 1)
        return texts.gradients(ending_in_word, partial(_of_last_tokens, len(word))).sum(0)


def _forms(token: int, tokenizer: Any, vectors: Tensor | None) -> list[int]:
    """The token, and those near it that are forms of the same word, such as ` Seas` for ` sea`.

    Other near tokens may be of another concept: ` music` is near ` wine`, and would be far easier to steer to.
    """
    if vectors is None:
        return [token]
    word = read_token(tokenizer, token).lower()

    def is_form(other: str) -> bool:
        same_letters = takewhile(lambda pair: pair[0] == pair[1], zip(word, other, strict=False))
        shared = sum(not letter.isspace() for letter, _ in same_letters)
        return shared >= min(_SHORTEST_STEM, len(word.strip()), max(len(other.strip()), _SHORTEST_FORM))

    nearest = (vectors @ vectors[token]).topk(min(_NEAREST_TOKENS, len(vectors))).indices.tolist()
    return list(dict.fromkeys([token, *(each for each in nearest if is_form(read_token(tokenizer, each).lower()))]))


def _of_any_token(tokens: list[int], anywhere: bool, log_probabilities: Tensor, _: Tensor) -> Tensor:
    by_position = log_probabilities[:, 1:, tokens].logsumexp(-1)
    return by_position.logsumexp(1).sum() if anywhere else by_position.sum()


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
