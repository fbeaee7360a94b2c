"""The real model, with the sites that its transcoders read and write."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sae_pipeline.analysis.circuits.anatomy import anatomy_of
from sae_pipeline.config.activations import Site
from sae_pipeline.models.adapter import ModelAdapter
from sae_pipeline.models.hook_names import FAMILIES
from sae_pipeline.models.hooks import intercept
from sae_pipeline.models.widening import InFloat32


class TracedModel:
    def __init__(self, adapter: ModelAdapter, name: str) -> None:
        self.name = name
        module: Any = adapter.module
        self.module = module
        self.device = adapter.device
        self.config = module.config.get_text_config()
        self.anatomy = anatomy_of(module.config.model_type, name)
        self.family = FAMILIES[module.config.model_type]
        self.layers: int = self.config.num_hidden_layers
        self._adapter = adapter
        self._find = cache(adapter.find)  # each search walks the whole model

    def in_block(self, layer: int, name: str = "") -> nn.Module:
        return self._find(f"{self.family.blocks}.{layer}.{name}".rstrip("."))

    def beside_blocks(self, name: str) -> nn.Module:
        return self._find(f"{self.family.blocks.rpartition('.')[0]}.{name}")

    def site(self, layer: int, hook: str) -> Site:
        return self.family.sites(layer)[f"blocks.{layer}.{hook}"]

    def hooked(self, layer: int, hook: str, handler: Any) -> Any:
        site = self.site(layer, hook)
        return intercept(self._find(site.module), site, handler)

    def logit_readers(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors and biases that give those tokens' logits, less the mean logit, from the last hidden state."""
        head = self.module.get_output_embeddings()
        mean = sum(part.sum(0, dtype=torch.float32) for part in head.weight.detach().split(8192)) / len(head.weight)
        vectors = head.weight.detach()[tokens].float() - mean
        if getattr(head, "bias", None) is None:
            return vectors, vectors.new_zeros(len(tokens))
        bias = head.bias.detach().float()
        return vectors, bias[tokens] - bias.mean()

    @torch.no_grad()
    def run(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The last position's hidden state and logits, for ids [copies, positions]."""
        states: list[Tensor] = []
        final_norm = self.beside_blocks(self.anatomy.final_norm)
        with ExitStack() as hooks, InFloat32() if self._adapter.widens else nullcontext():
            hooks.enter_context(final_norm.register_forward_hook(lambda _, __, out: states.append(out[:, -1].clone())))
            logits = self.module(input_ids=ids.to(self.device), use_cache=False, logits_to_keep=1).logits[:, -1]
        return states[0].float(), logits.float()

    @contextmanager
    def giving_attention_patterns(self) -> Iterator[None]:
        """Only the plain implementation of attention returns them."""
        before = self.config._attn_implementation
        self.module.set_attn_implementation("eager")
        try:
            yield
        finally:
            self.module.set_attn_implementation(before)
