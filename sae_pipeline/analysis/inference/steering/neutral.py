"""Texts that the model writes from neutral openings. They tell what steering does to its fluency."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sae_pipeline.analysis.inference.generation import LIKELIEST, Sampler, longest_input
from sae_pipeline.config.activations import Site
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import from_rows, intercept, run_checked, to_rows

OPENINGS = (
    "In the end it",
    "We went to the",
    "This is about a",
    "My friend said that",
    "The story of the",
    "People often talk about",
    "Last week, the",
    "Here is a good",
)
NEW_TOKENS = 30
_OPENING_TOKENS = 3
_SAMPLES_PER_OPENING = 4
_TEXTS_PER_PASS = 8
Score = Callable[[Tensor, Tensor], Tensor]
"""One number, from log-probabilities [texts, positions, tokens] and the texts' ids."""


class NeutralTexts:
    """Its passes run with whatever edits there are at the time. Ask for `plain` first while there are none."""

    def __init__(self, adapter: ModelAdapter, site: Site, tokenizer: Any) -> None:
        self._adapter = adapter
        self._site = site
        self._tokenizer = tokenizer
        text = adapter.spec.text
        openings = tokenizer(list(OPENINGS), add_special_tokens=False)["input_ids"]
        length = min(_OPENING_TOKENS, *map(len, openings))
        self._openings = torch.tensor([[*text.get("prefix", ()), *each[:length]] for each in openings])
        self.opening_length = self._openings.shape[1]
        room = (longest_input(adapter) or text["context"]) - self.opening_length
        self._new_tokens = max(min(NEW_TOKENS, room), 1)

    def sample(self, per_opening: int, seed: int) -> Tensor:
        """[texts, tokens], with the openings."""
        sampler = Sampler(self._adapter, self._openings.repeat(per_opening, 1), seed)
        for _ in range(self._new_tokens):
            sampler.step()
        return sampler.ids.cpu()

    @cached_property
    def plain(self) -> Tensor:
        return self.sample(_SAMPLES_PER_OPENING, seed=0)

    def log_probabilities(self, ids: Tensor) -> Tensor:
        """[texts, positions, tokens], of the token after each position."""
        items = Items(ids, [0] * len(ids), torch.full((len(ids),), ids.shape[1]))
        return run_checked(self._adapter, items).float().log_softmax(-1)

    def of_new_tokens(self, log_probabilities: Tensor, ids: Tensor) -> Tensor:
        """[texts, new tokens]: the log-probability of each token that follows the opening."""
        new = ids[:, self.opening_length :, None].to(log_probabilities.device)
        return log_probabilities[:, self.opening_length - 1 : -1].gather(2, new)[..., 0]

    def perplexity(self, ids: Tensor) -> float:
        parts = [self.of_new_tokens(self.log_probabilities(each), each) for each in ids.split(_TEXTS_PER_PASS)]
        return math.exp(-float(torch.cat(parts).mean()))

    def distinct_share(self, ids: Tensor) -> float:
        """Of a text's new tokens, on average. A text that repeats itself has a low perplexity, and is not fluent."""
        new = ids[:, self.opening_length :].tolist()
        return sum(len(set(each)) / len(each) for each in new) / len(new)

    def written(self, ids: Tensor) -> Sequence[str]:
        return list(self._tokenizer.batch_decode(ids[:, self.opening_length :], skip_special_tokens=True))

    def gradients(self, ids: Tensor, score: Score) -> Tensor:
        """[rows, width]: the score's gradient by the site's row at each position but the unsteered first."""
        return torch.cat([self._gradients(each, score)[:, 1:].flatten(0, 1) for each in ids.split(_TEXTS_PER_PASS)])

    def _gradients(self, ids: Tensor, score: Score) -> Tensor:
        leaves = []

        def as_leaf(signal: Tensor) -> Tensor:
            leaves.append(to_rows(signal, self._site).float().detach().requires_grad_())
            return from_rows(leaves[0].clone(), signal, self._site)

        with torch.enable_grad(), intercept(self._adapter.find(self._site.module), self._site, as_leaf):
            (found,) = torch.autograd.grad(score(self.log_probabilities(ids), ids), leaves[0])
        return found


def expected_surprise(steered: Tensor, plain: Tensor) -> float:
    """In nats under the `plain` log-probabilities, of a token that is sampled from the `steered` ones."""
    likeliest = steered.topk(min(LIKELIEST, steered.shape[-1]))
    return -float((likeliest.values.softmax(-1) * plain.gather(-1, likeliest.indices)).sum(-1).mean())
