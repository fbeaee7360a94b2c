"""Sampling text from a language model, a token at a time and with a random generator of its own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import run_checked

LIKELIEST = 50
"""Each token is drawn from so many, as transformers does by default."""


def longest_input(adapter: ModelAdapter) -> int | None:
    """In tokens, if the model states it."""
    if not adapter.spec.config.is_pretrained or not adapter.spec.modality.has_tokens:
        return None
    model: Any = adapter.module
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


class Sampler:
    """Continues a batch of prompts of equal length."""

    def __init__(self, adapter: ModelAdapter, prompts: Tensor, seed: int | None, temperature: float = 1.0) -> None:
        if temperature < 0:
            raise ConfigError(f"`temperature` is {temperature}. Give 0 or more.")
        if not prompts.shape[1]:
            raise ConfigError("The prompt is empty, and this model has no start token. Give some text.")
        self.ids = prompts.to(adapter.device)
        """The prompts, and the tokens that were drawn so far."""
        self._adapter = adapter
        self._temperature = temperature
        self._cache: Any = None
        self._random = torch.Generator()
        if seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(seed)

    def _next_logits(self) -> Tensor:
        if not self._adapter.spec.config.is_pretrained:
            window = self.ids[:, -self._adapter.spec.text["context"] :]  # it may take no more than it was harvested on
            count, length = window.shape
            items = Items(window.cpu(), [0] * count, torch.full((count,), length))
            return run_checked(self._adapter, items)[:, -1]
        unread = self.ids if self._cache is None else self.ids[:, -1:]
        output = self._adapter.module(input_ids=unread, use_cache=True, cache=self._cache)
        if not hasattr(output, "logits"):
            raise ConfigError("This model has no language-model head. Load it with AutoModelForCausalLM.")
        self._cache = getattr(output, "cache", None)
        logits: Tensor = output.logits[:, -1]
        return logits

    @torch.no_grad()
    def step(self) -> Tensor:
        """Draws the next token of each prompt."""
        logits = self._next_logits()[:, : self._adapter.spec.text.get("vocabulary_size")].float().cpu()
        if self._temperature == 0:
            tokens = logits.argmax(1, keepdim=True)
        else:
            likeliest = logits.topk(min(LIKELIEST, logits.shape[1]))
            probabilities = (likeliest.values / self._temperature).softmax(1)
            tokens = likeliest.indices.gather(1, probabilities.multinomial(1, generator=self._random))
        self.ids = torch.cat([self.ids, tokens.to(self.ids.device)], 1)
        return tokens[:, 0]

    def pieces(self, tokenizer: Any, max_new_tokens: int) -> Iterator[str]:
        """The text that each new token of the first prompt adds, until the model ends its text or its turn."""
        longest = longest_input(self._adapter)
        if longest and self.ids.shape[1] + max_new_tokens > longest:
            raise ConfigError(
                f"The prompt has {self.ids.shape[1]} tokens, and with {max_new_tokens} new ones that is more than the "
                f"{longest} that {self._adapter.spec.config.model} takes. Shorten the prompt, or ask for fewer tokens."
            )
        return self._pieces(tokenizer, max_new_tokens)

    def _pieces(self, tokenizer: Any, max_new_tokens: int) -> Iterator[str]:
        ends = end_tokens(self._adapter, tokenizer)

        # With the prompt, since some tokenizers drop the space in front of a text's first word.
        def whole_text() -> str:
            return str(tokenizer.decode(self.ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False))

        written = len(whole_text())
        for _ in range(max_new_tokens):
            if int(self.step()[0]) in ends:
                return
            text = whole_text().rstrip("\ufffd")  # a later token may finish that character
            yield text[written:]
            written = max(len(text), written)


def end_tokens(adapter: ModelAdapter, tokenizer: Any) -> set[int]:
    """Those that end a text, or a chat model's turn."""
    stated = getattr(getattr(adapter.module, "generation_config", None), "eos_token_id", None)
    stated = stated if isinstance(stated, list) else [stated]
    return {token for token in (*stated, tokenizer.eos_token_id) if token is not None}
