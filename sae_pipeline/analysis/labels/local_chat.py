"""A chat model that runs here."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from sae_pipeline.analysis.labels.chat import Chat, Shown, prompt, quoted
from sae_pipeline.engine.hub.pretrained import Pretrained, quiet_transformers
from sae_pipeline.errors import ConfigError

_ASK = "Does the example above fit the description {label}, at the part between << and >>? Reply Yes or No."
_MOST_NEW_TOKENS = 32


class LocalChat(Chat):
    def __init__(self, pretrained: Pretrained, device: str) -> None:
        from transformers import AutoModelForCausalLM

        self._tokenizer = pretrained.tokenizer()
        if not self._tokenizer.chat_template:
            raise ConfigError(f"{pretrained.where}: {pretrained.name} has no chat template. Name a chat model.")
        options = {
            "dtype": torch.float32 if device == "cpu" else "auto",
            "trust_remote_code": False,
            "use_kernels": False,
        }
        self._model = pretrained.load(AutoModelForCausalLM, **options).to(device).eval()
        self._where = pretrained.where

    def _ids(self, messages: list[dict[str, Any]]) -> Any:
        inputs = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, return_dict=True, return_tensors="pt"
        )
        needed = inputs["input_ids"].shape[1] + _MOST_NEW_TOKENS
        if needed > getattr(self._model.config.get_text_config(), "max_position_embeddings", needed):
            raise ConfigError(f"{self._where}: a prompt needs {needed:,} tokens. Name a model with a longer context.")
        return inputs.to(self._model.device)

    @torch.no_grad()
    def reply(self, messages: list[dict[str, Any]]) -> str:
        inputs = self._ids(messages)
        with quiet_transformers():
            output = self._model.generate(**inputs, max_new_tokens=_MOST_NEW_TOKENS, do_sample=False)
        return str(self._tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

    @torch.no_grad()
    def fits(self, label: str, examples: list[Shown]) -> list[float]:
        """By the odds of Yes against No, which a model gives even if it is too small to keep to a format."""
        yes, no = (self._tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No"))
        prompts = [
            self._ids(prompt([example], _ASK.format(label=quoted(label))))["input_ids"][0] for example in examples
        ]
        # One pass for all. Padding on the right changes nothing before it, so it needs no mask.
        ends = torch.tensor([len(each) - 1 for each in prompts], device=self._model.device)
        kept, columns = ends.unique(return_inverse=True)
        logits = self._model(
            input_ids=pad_sequence(prompts, batch_first=True), logits_to_keep=kept, use_cache=False
        ).logits
        at_ends = logits[torch.arange(len(prompts)), columns].float()
        return [float(each) for each in at_ends[:, yes] - at_ends[:, no]]
