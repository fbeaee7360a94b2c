"""Which tokens a forward pass holds, whoever has called the model."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from sae_pipeline.analysis.inference.edits import Places
from sae_pipeline.models.adapter import Items, ModelSpec
from sae_pipeline.models.hooks import first_tensor
from sae_pipeline.models.positions import Layout, eligible


def text_tower(model: Any) -> nn.Module:
    """The module that is given the token ids."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        model = model.get_encoder()
    else:
        model = getattr(model, "text_model", None) or getattr(model, "base_model", model)
    assert isinstance(model, nn.Module)
    return model


class Pass:
    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        self._spec = spec
        self._layout = layout
        self._tokens: tuple[Tensor, Tensor, Tensor] | None = None
        self.items: Items | None = None
        """Of `run`, which alone knows their roles, and pads them without a mask."""

    def note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Under `generate`, a pass sees only the newest tokens, and may be padded on the left."""
        ids = first_tensor((kwargs.get("input_ids"), kwargs.get("inputs_embeds"), args, kwargs))
        if ids is None:
            self._tokens = None
            return
        if ids.is_floating_point():  # embeddings, which count as plain tokens
            ids = torch.full(ids.shape[:2], -1)
        # The cache's keyword differs between models and releases.
        cache = next((each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")), None)
        seen = kwargs.get("attention_mask")
        if not isinstance(seen, Tensor) or seen.ndim != 2:
            seen = ids.new_ones((len(ids), ids.shape[1] + (0 if cache is None else int(cache.get_seq_length()))))
        self._tokens = ids.cpu(), (seen.cumsum(1) - 1)[:, -ids.shape[1] :].cpu(), seen[:, -ids.shape[1] :].bool().cpu()

    def places(self, count: int, positions: int) -> Places:
        position = torch.arange(positions).expand(count, -1)
        real = torch.ones((count, positions), dtype=torch.bool)
        if not self._spec.modality.has_tokens or self._layout.positions:
            layout = dataclasses.replace(self._layout, positions=positions)
            return Places(position, real, eligible(self._spec, layout, Items(None, [0] * count)))
        if self._tokens is None:
            return Places(position, real, real)
        ids, position, real = self._tokens
        if self.items:
            real = self.items.attention_mask
            roles = self.items.roles
        else:
            real = real
            roles = None
        items = Items(ids, [0] * len(ids), (position * real).amax(1) + 1, roles)
        return Places(position, real, eligible(self._spec, self._layout, items, position, real))
