"""Quicker forms of the GELU that GPT-2 and Gemma use."""

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation

from sae_pipeline.kernels.choice import backend_for

_FEWEST_TO_LOOK_UP = 1 << 20


class _Gelu(nn.GELU):
    def forward(self, x: Tensor) -> Tensor:
        is_slow = x.is_cpu and x.dtype == torch.bfloat16 and x.numel() >= _FEWEST_TO_LOOK_UP
        if is_slow and not x.requires_grad:
            return backend_for(x.device).gelu(x)
        return super().forward(x)


def use_quick_gelu(model: nn.Module) -> None:
    """It is the same function. `NewGELUActivation` takes eight kernels over it."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation | GELUTanh):
                setattr(parent, name, _Gelu("tanh"))
